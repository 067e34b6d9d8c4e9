"""Doob's h-transform (Doob, 1957; Denker et al., 2024), for a known or a learned h."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, take
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request, fitting_batch, integrate, prior
from scoresteer.diffusion.solvers import SDE
from scoresteer.errors import UserError
from scoresteer.networks.predictor import LogH
from scoresteer.steering.gradient import GradientGuidance, differentiate
from scoresteer.steering.guide import Guide, check_partner
from scoresteer.steering.likelihood import chosen
from scoresteer.steering.population import Result, check_counts, in_chunks, log_mean_exp, populations


class Doob(GradientGuidance):
    """s + scale grad log h(t, x), for h = E[exp(r(X_0) / temperature) | X_t = x].

    `log_h(x, t)` gives (B,) values, and may take a `label`. With the exact h and scale 1, this is the
    denoiser of the tilted law. `doob` samples it from the right start.
    """

    def __init__(
        self, base: Denoiser, log_h: Callable[..., Tensor], scale: float = 1.0, **options: Any
    ) -> None:
        owner = getattr(log_h, "__self__", log_h)
        check_partner(base, owner, "h")
        if isinstance(log_h, LogH):
            log_h = _Learned(log_h)
        guide = log_h if isinstance(log_h, Guide) else Guide(log_h, getattr(owner, "classes", ()))
        super().__init__(base, guide, scale, **options)

    def log_h(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.guide.call(condition, x, t)

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        *_, gradient = differentiate(
            lambda x, t, y: (self.log_h(x, t, y), x), x, t, condition, self.guide.name
        )
        return self.base(x, t, self.for_base(condition)), gradient


class _Learned(Guide):
    def __init__(self, network: LogH) -> None:
        super().__init__(self._of_label if network.classes else self._alone, network.classes)
        self.network, self.name = network, "The learned h"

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
    candidates, chosen in proportion to h. That matters unless alpha_T is near 0.
    """
    check_counts(steps=steps, starts=starts)
    model, times = Doob(denoiser, log_h, scale), denoiser.schedule.times(steps)
    size, samples, weights = batch_size or fitting_batch(model), [], []
    for pool in populations(model, n, starts, condition, seed, size * starts):
        x = prior(model, times[0], pool.randomness.split(starts))
        (log_weights,) = in_chunks(lambda x, y: [model.log_h(x, times[0], y)], x, pool.condition, size)
        if not log_weights.isfinite().all():
            raise UserError(
                "log h is NaN or infinite at the starting time. It must be finite wherever t > 0."
            )
        weights.append(log_weights.double())
        x = pool.choose(x, scale * weights[-1].view(-1, starts), "h")
        y = take(pool.condition, slice(None, None, starts))
        samples.append(integrate(model, x, times, y, SDE(model.schedule), pool.randomness))
    return Result(torch.cat(samples), log_mean_exp(torch.cat(weights)).item())
