"""Sampling as a Markov chain, whose steps can be evaluated again under other weights.

A step draws x_s from q(x_s | x_t, x_0 = D). This is the reverse SDE, and so the memoryless noise schedule of
Domingo-Enrich et al. (2025): the sample forgets the noise that it started from.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import integrate, prior
from scoresteer.diffusion.schedules import Schedule
from scoresteer.diffusion.solvers import Denoise, Solver, transition


@dataclass(frozen=True)
class Paths:
    """B runs of a chain of T steps. Only `samples` may carry a gradient."""

    times: Tensor  # (T + 1,), on the host
    condition: Condition
    states: Tensor  # (T, B, ...) x_t before each step
    estimates: Tensor  # (T, B, ...) the D that each step took
    noise: Tensor  # (T, B, ...) the standard normal that it added. The last step adds none.
    samples: Tensor  # (B, ...)
    precisions: Tensor  # (T,) see `precisions`

    def at(self, values: Tensor, steps: Tensor) -> Tensor:
        """Return (V, B, ...) entries of values (T, B, ...), at each path's own steps (V, B)."""
        return values[steps, torch.arange(steps.shape[1], device=steps.device)]

    def all_steps(self) -> Tensor:
        """Return (T, B) indices of every step of every path."""
        count, size = self.states.shape[:2]
        return torch.arange(count, device=self.states.device)[:, None].expand(-1, size)

    def evaluate(self, denoiser: Denoiser, steps: Tensor) -> Tensor:
        """Return (V, B, ...) estimates of `denoiser`, at each path's own steps (V, B)."""
        times = self.times.float().to(steps.device, non_blocking=True)[steps]
        pairs = zip(self.at(self.states, steps), times, strict=True)
        return torch.stack([denoiser(x, t, self.condition) for x, t in pairs])

    def inner(self, a: Tensor, b: Tensor, steps: Tensor) -> Tensor:
        """Return (V, B) inner products of two changes of D. A squared norm is twice that step's KL."""
        return self.precisions[steps] * (a * b).flatten(2).sum(2)


def precisions(schedule: Schedule, times: Tensor) -> Tensor:
    """Return (T,) w, such that two chains whose D differ by d at a step have a KL of w |d|^2 / 2 there.

    w is the step's gain in (alpha / sigma)^2 (Kingma et al., 2021). The last step has no noise, so any
    change would cost infinity. It is charged as if it added noise of the level that it removes.
    """
    snr = schedule.level(times[:-1]) ** -2
    return torch.cat([snr.diff(), snr[-1:]])


class _Recorder(Solver):
    """Records each step. The last `attached` of the `steps` pass gradients, with activation checkpointing."""

    def __init__(self, schedule: Schedule, steps: int, attached: int) -> None:
        super().__init__(schedule)
        self.steps = steps
        self.attached = attached
        self.records: list[tuple[Tensor, Tensor, Tensor]] = []

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        left = self.steps - len(self.records)
        if left > self.attached:
            with torch.no_grad():
                clean = denoise(x, t)
        else:  # the last step's activations are the first to be used, so dropping them would gain nothing
            torch.clear_autocast_cache()  # weights that were cast under no_grad would pass no gradient
            clean = checkpoint(denoise, x, t, use_reentrant=False) if left > 1 else denoise(x, t)
        mean, deviation = transition(self.schedule, x, clean, t, s)
        noise = randomness.normal(x.shape[1:]) if deviation else torch.zeros_like(x)
        self.records.append((x.detach(), clean.detach(), noise))
        return mean + deviation * noise


def roll_out(
    denoiser: Denoiser, condition: Condition, steps: int, randomness: Randomness, attached: int = 0
) -> Paths:
    """Return one path for each stream of `randomness`, with a gradient through its last `attached` steps."""
    schedule = denoiser.schedule
    times = schedule.times(steps)
    recorder = _Recorder(schedule, steps, attached)
    x = integrate(denoiser, prior(denoiser, times[0], randomness), times, condition, recorder, randomness)
    states, estimates, noise = map(torch.stack, zip(*recorder.records, strict=True))
    weights = precisions(schedule, times).to(x.device, x.dtype, non_blocking=True)
    return Paths(times, condition, states, estimates, noise, x, weights)


@torch.no_grad()
def divergence(paths: Paths, reference: Denoiser) -> Tensor:
    """Return (B,) sums of the steps' KLs to `reference`. Their mean bounds the KL between the samples' laws.

    The paths and the reference must both run in float32, or else it measures their rounding.
    """
    steps = paths.all_steps()
    change = paths.estimates - paths.evaluate(reference, steps)
    return paths.inner(change, change, steps).sum(0) / 2


def pull_back(paths: Paths, reference: Denoiser, gradient: Tensor) -> Tensor:
    """Return (T, B, ...) changes of D, (sigma^2 / alpha) a_t, for the lean adjoint that ends on `gradient`.

    a_t is the gradient carried back along the paths by the Jacobians of the reference's own steps. The first
    step takes the second's change: it tends to a constant there, while a network's error grows as 1 / alpha.
    """
    schedule = reference.schedule
    adjoint = gradient
    changes = []
    for k in range(len(paths.states) - 1, 0, -1):
        x = paths.states[k].clone().requires_grad_()
        t, s = paths.times[k : k + 2]
        with torch.enable_grad():
            mean, _ = transition(schedule, x, reference(x, t, paths.condition), t, s)
        [adjoint] = torch.autograd.grad(mean, x, adjoint)
        alpha, sigma = map(float, schedule(t))
        changes.append(sigma**2 / alpha * adjoint)
    return torch.stack([changes[-1], *reversed(changes)])
