"""The best of N finished samples (Stiennon et al., 2020)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request
from scoresteer.errors import UserError
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.guide import Steered
from scoresteer.steering.importance import importance
from scoresteer.steering.method import Method, Sampler
from scoresteer.steering.population import Result
from scoresteer.steering.reward import Reward, RewardLike
from scoresteer.steering.tilt import TiltOptions, weighing


def best_of_n(
    denoiser: Denoiser,
    reward: RewardLike,
    particles: int,
    n: int | Tensor,
    seed: int = 0,
    *,
    condition: Request = None,
    steps: int = 32,
    sampler: str = "multistep",
    batch_size: int | None = None,
) -> Result:
    """Return n samples, each the best of N = `particles`. The other arguments are those of `importance`.

    Their KL from the base is at most log N - (N - 1) / N. They follow no exponential tilt, and `log_z` is
    that of temperature 1.
    """
    return importance(
        denoiser,
        reward,
        temperature=1.0,
        n=n,
        seed=seed,
        condition=condition,
        particles=particles,
        steps=steps,
        sampler=sampler,
        batch_size=batch_size,
        greedy=True,
    )


def _build(model: Denoiser, guide: Reward, options: TiltOptions, settings: Sampling) -> Sampler:
    base = options.base(model)
    reward = options.reward(guide, model)
    best_of: Callable[..., Result] = partial(best_of_n, base, reward, sampler=settings.sampler)

    def draw(scale: float, **request: object) -> Result:
        if scale < 1 or scale % 1:
            raise UserError(f"The scale of best-of-n is N, a whole number from 1; got {scale:g}.")
        return best_of(int(scale), **request)

    return weighing(Steered(base, reward), draw, settings)


METHOD = Method(
    name="best-of-n",
    convention="the best of N samples: the scale is N, and 1 is the base",
    build=_build,
    options=TiltOptions,
    scales=(4, 16, 64),
    needs_reward=True,
)
