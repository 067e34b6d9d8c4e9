"""What the gradient methods share: the gradient itself, and its strength over time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, apply, fields, per_sample
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError, suggest
from scoresteer.steering.cfg import strength
from scoresteer.steering.guide import Guide, Steered

Objective = Callable[[Tensor, Tensor, Condition], tuple[Tensor, Tensor]]  # -> (B,) values, and a by-product

RAMPS: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": torch.ones_like,
    "rising": lambda level: 1 / (1 + level),
    "falling": lambda level: level / (1 + level),
}


def differentiate(
    objective: Objective, x: Tensor, t: Tensor, condition: Condition, name: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The objective's two outputs, then the gradient of the first in x, even under no_grad or inference_mode.

    No parameter's `grad` is touched. If the caller is differentiating in x too, the outputs stay attached.
    """
    nested = torch.is_grad_enabled() and x.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        x = x if nested else x.detach().clone().requires_grad_()
        try:  # tensors made under inference_mode cannot be saved for backward, but their clones can
            value, other = objective(x, t.clone(), apply(torch.clone, condition))
        except RuntimeError as error:
            if "Can't call numpy() on Tensor that requires grad" not in str(error):
                raise
            raise _no_gradient(name) from error
        if not value.requires_grad:
            raise _no_gradient(name)
        (gradient,) = torch.autograd.grad(value.sum(), x, retain_graph=nested, allow_unused=True)
    if gradient is None:
        raise _no_gradient(name)
    if not gradient.isfinite().all():
        raise UserError(f"The gradient of {name} is NaN or infinite. Make it smooth, or steer less strongly.")
    return (value, other, gradient) if nested else (value.detach(), other.detach(), gradient)


def _no_gradient(name: str) -> UserError:
    return UserError(
        f"{name} has no gradient, and this method needs one. Write it in differentiable torch operations, or "
        "use a method for black boxes: smc with the base proposal, doob, rejection, importance or best-of-n."
    )


class GradientGuidance(Steered):
    """Adds w(t) grad f(x_t) to the score, which is D + w(t) (sigma^2 / alpha) grad f.

    w is `scale` times the `ramp` (a name in RAMPS, or a function of the noise level sigma / alpha), and 0 at
    levels outside `interval`. `normalize` keeps the gradient's direction alone: D then moves by a root mean
    square of w sigma / sqrt(alpha^2 + sigma^2), whatever the size of f.
    """

    def __init__(
        self,
        base: Denoiser,
        guide: Guide,
        scale: float = 1.0,
        interval: tuple[float, float] | None = None,
        ramp: str | Callable[[Tensor], Tensor] = "constant",
        normalize: bool = False,
    ) -> None:
        super().__init__(base, guide)
        if isinstance(ramp, str) and ramp not in RAMPS:
            raise UserError(f"Unknown ramp {ramp!r}. {suggest(ramp, RAMPS)}")
        self.scale, self.low, self.high = strength(scale, interval)
        self.ramp, self.normalize = RAMPS[ramp] if isinstance(ramp, str) else ramp, normalize

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        """The estimate to correct, and grad f."""
        raise NotImplementedError

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        level = self.schedule.level(t)
        inside = (self.low <= level) & (level <= self.high)
        aimless = self.guide.field is not None and self.guide.field not in fields(condition)
        if aimless or (t.ndim == 0 and not inside) or self.idle():
            return super().forward(x, t, condition)
        clean, gradient = self.ascent(x, t, condition)
        alpha, sigma = self.schedule.at(t, x)
        if self.normalize:
            size = torch.linalg.vector_norm(gradient.flatten(1), dim=1) / math.sqrt(x[0].numel())
            shift = sigma / torch.hypot(alpha, sigma) * gradient / per_sample(size.clamp(min=1e-20), x)
        else:
            shift = sigma**2 / alpha * gradient
        return clean + per_sample(self.scale * self.ramp(level) * inside, x) * shift

    def idle(self) -> bool:
        return self.scale == 0
