"""Doob's h-transform (Doob, 1957; Denker et al., 2024), for a known, a learned or an estimated h."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, check_calls
from scoresteer.diffusion.sampling import Request, integrate, prior
from scoresteer.diffusion.solvers import SDE
from scoresteer.errors import UserError
from scoresteer.networks.predictor import LogH
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering import tilt
from scoresteer.steering.gradient import GradientGuidance, Ramp, differentiate
from scoresteer.steering.guide import Guide, check_partner
from scoresteer.steering.likelihood import chosen
from scoresteer.steering.method import GuideKind, Method, Sampler
from scoresteer.steering.population import Result, check_counts, in_chunks, log_mean_exp, populations
from scoresteer.steering.rollouts import doob_monte_carlo


class Doob(GradientGuidance):
    """s + scale grad log h(t, x), for h = E[exp(r(X_0) / temperature) | X_t = x].

    `log_h(x, t)` gives (B,) values, and may take a `label`. With the exact h and scale 1, this is the
    denoiser of the tilted law. `doob` samples it from the right start. The other arguments are those of
    `GradientGuidance`.
    """

    def __init__(
        self,
        base: Denoiser,
        log_h: Callable[..., Tensor],
        scale: float = 1.0,
        *,
        interval: tuple[float, float] | None = None,
        ramp: Ramp = "constant",
        normalize: bool = False,
    ) -> None:
        owner = getattr(log_h, "__self__", log_h)
        check_partner(base, owner, "h")
        if isinstance(log_h, LogH):
            log_h = _Learned(log_h)
        guide = log_h if isinstance(log_h, Guide) else Guide(log_h, getattr(owner, "classes", ()))
        super().__init__(base, guide, scale, interval, ramp, normalize)

    def log_h(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return (B,) values of log h(t, x)."""
        return torch.as_tensor(self.guide.call(condition, x, t))

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        def objective(x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
            return self.log_h(x, t, condition), x

        gradient = differentiate(objective, x, t, condition, self).gradient
        return self.base(x, t, self.for_base(condition)), gradient


class _Learned(Guide):
    def __init__(self, network: LogH) -> None:
        super().__init__(self._of_label if network.classes else self._alone, network.classes)
        self.network = network
        self.name = "The learned h"

    def _of_label(self, x: Tensor, t: Tensor, label: Tensor) -> Tensor:
        return chosen(self.network(x, t), label)

    def _alone(self, x: Tensor, t: Tensor) -> Tensor:
        return self.network(x, t)[:, 0]


@torch.no_grad()
def doob(
    denoiser: Denoiser,
    log_h: Callable[..., Tensor],
    n: int | Tensor = 4096,
    seed: int = 0,
    *,
    scale: float = 1.0,
    condition: Request = None,
    steps: int = 64,
    starts: int = 8,
    batch_size: int | None = None,
) -> Result:
    """Run the h-transformed reverse SDE. `log_z` is log E[h(T, X_T)], and so is as good as h.

    The transform also tilts the starting law by h(T, .), so each sample starts from one of `starts`
    candidates, chosen in proportion to h. That matters unless alpha_T is near 0. `log_h` and `scale` are
    those of `Doob`, and the other arguments those of `ss.sample`.
    """
    check_counts(steps=steps, starts=starts)
    model = Doob(denoiser, log_h, scale)
    times = denoiser.schedule.times(steps)
    size = batch_size or fitting_batch(model)
    samples = []
    start_weights = []
    for population in populations(model, n, starts, condition, seed, size * starts):
        x = prior(model, times[0], population.randomness.split(starts))
        [log_weights] = in_chunks(lambda x, y: [model.log_h(x, times[0], y)], x, population.condition, size)
        if not log_weights.isfinite().all():
            raise UserError(
                "log h is NaN or infinite at the starting time. It must be finite wherever t > 0."
            )
        log_weights = log_weights.double()
        start_weights.append(log_weights)
        x = population.choose(x, scale * log_weights.view(-1, starts), "h")
        solver = SDE(model.schedule)
        samples.append(integrate(model, x, times, population.group_condition, solver, population.randomness))
        check_calls(model)
    return Result(torch.cat(samples), log_mean_exp(torch.cat(start_weights)).item())


class Options(tilt.TiltOptions):
    starts: tilt.Count = 8
    """Candidates for each sample's starting noise, chosen among in proportion to h."""
    rollouts: tilt.Count = 64
    """Candidates at each step when a reward is given, each with one rollout that estimates its h."""
    rollout_steps: Annotated[int, Field(ge=1, le=10_000)] = 6
    """The most steps of a rollout."""


def _build_learned(model: Denoiser, log_h: LogH, options: Options, settings: Sampling) -> Sampler:
    base = options.base(model)
    transform: Callable[..., Result] = partial(doob, base, log_h, starts=options.starts)

    def draw(scale: float, **request: object) -> Result:
        return transform(scale=scale, **request)

    return tilt.weighing(Doob(base, log_h), draw, settings)


_BY_ROLLOUTS = Method(
    name="doob",
    convention=tilt.CONVENTION,
    build=partial(tilt.tilting, doob_monte_carlo),
    options=Options,
    scales=tilt.SCALES,
    needs_reward=True,
    sampler=lambda options: "sde",
)
_BY_LEARNED_H = replace(
    _BY_ROLLOUTS,
    name="learned-h",
    convention="s + scale grad log h: 0 is the base, 1 is the tilt that h was trained for",
    build=_build_learned,
    fixed_options=("label", "event", "rollouts", "rollout_steps"),
    needs_reward=False,
    guide=GuideKind("learned-h", lambda guide: isinstance(guide, LogH)),
)
METHOD = replace(_BY_ROLLOUTS, with_guide=_BY_LEARNED_H)
