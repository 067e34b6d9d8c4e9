"""What a network may predict. Each is p = a x_0 + b z, so one pair of formulas converts them all."""

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import per_sample
from scoresteer.diffusion.schedules import Schedule
from scoresteer.errors import UserError


def coefficients(kind: str, schedule: Schedule, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return (a, b) of p = a x_0 + b z, each shaped like t."""
    zero = torch.zeros_like(t)
    one = torch.ones_like(t)
    match kind:
        case "clean":
            return one, zero
        case "noise":
            return zero, one
        case "score":
            return zero, -1 / schedule(t)[1]
        case "velocity":
            return schedule.velocity(t)
    raise UserError(f"Unknown prediction {kind!r}. Choose from: clean, noise, score, velocity.")


def from_clean(kind: str, schedule: Schedule, clean: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """Return the prediction p = a x_0 + b (x_t - alpha x_0) / sigma."""
    t = per_sample(t, x)
    a, b = coefficients(kind, schedule, t)
    alpha, sigma = schedule(t)
    return a * clean + b / sigma * (x - alpha * clean)


def to_clean(kind: str, schedule: Schedule, prediction: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """Return the clean estimate x_0 = (b x_t - sigma p) / (alpha b - sigma a)."""
    t = per_sample(t, x)
    a, b = coefficients(kind, schedule, t)
    alpha, sigma = schedule(t)
    determinant = alpha * b - sigma * a
    return b / determinant * x - sigma / determinant * prediction
