"""Between the 8-bit pixels that files hold and the range [-1, 1] in which models work."""

import torch
from torch import Tensor

from scoresteer.errors import UserError


def from_pixels(pixels: Tensor) -> Tensor:
    """Return uint8 pixels as float32 in [-1, 1]."""
    return (pixels / 127.5).sub_(1)


def to_pixels(x: Tensor) -> Tensor:
    """Return images in [-1, 1] as the uint8 that a PNG would hold: clamped and rounded, never wrapped."""
    if not x.isfinite().all():
        raise UserError("The samples hold NaN or infinity. Lower the guidance scale, or take more steps.")
    return (x.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)
