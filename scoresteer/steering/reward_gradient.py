"""Guidance by the gradient of a reward of the clean estimate (Chung et al., 2023; Yu et al., 2023)."""

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.gradient import GradientGuidance, GradientOptions, Ramp, differentiate, following
from scoresteer.steering.method import Method, Sampler
from scoresteer.steering.reward import Reward, RewardLike, as_reward

# The exact Jacobian falls as alpha does, but a network's error in it does not, and is divided by alpha.
DEFAULT_INTERVAL = (0, 100)


class RewardGuidance(GradientGuidance):
    """s + scale grad r(decode(D(x_t))), through the Jacobian of the denoiser and the decoder.

    This is the tilt by exp(scale r) only for Gaussian data and a linear reward. The other arguments are
    those of `GradientGuidance`, but the default interval stops at the noise level 100.
    """

    guide: Reward
    through_base = True

    def __init__(
        self,
        base: Denoiser,
        reward: RewardLike,
        scale: float = 1.0,
        interval: tuple[float, float] | None = None,
        *,
        ramp: Ramp = "constant",
        normalize: bool = False,
    ) -> None:
        super().__init__(base, as_reward(reward), scale, interval or DEFAULT_INTERVAL, ramp, normalize)

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        derivative = differentiate(self._objective, x, t, condition, self)
        return derivative.estimate, derivative.gradient

    def _objective(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        clean = self.base(x, t, self.for_base(condition))
        return self.guide.unverified(self.decode(clean), condition), clean


def _build(model: Denoiser, reward: Reward, options: GradientOptions, settings: Sampling) -> Sampler:
    return following(RewardGuidance, model, options.reward(reward, model), options, settings)


METHOD = Method(
    name="reward-gradient",
    convention="s + scale grad r: 0 is the base",
    build=_build,
    options=GradientOptions,
    scales=(0.5, 1, 2, 4),
    needs_reward=True,
    sampler=GradientOptions.sampler,
    has_interval=True,
)
