"""Controls that are derived from an image. Images and controls are (B, C, H, W) in [-1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def edges(pixels: Tensor) -> Tensor:
    """Return the size of the Sobel gradient of the brightness: -1 if flat, 1 at a step of half the range."""
    grey = F.pad(pixels.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    across = grey[..., 2:] - grey[..., :-2]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = grey[..., 2:, :] - grey[..., :-2, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return (torch.hypot(across, down) / 2 - 1).clamp(max=1)


def lowres(pixels: Tensor, factor: int) -> Tensor:
    """Return the image with each square of `factor` pixels replaced by its mean."""
    height, width = pixels.shape[2:]
    means = F.avg_pool2d(pixels, factor, ceil_mode=True)
    return F.interpolate(means, scale_factor=factor)[..., :height, :width]


def mask(pixels: Tensor, draw: Tensor | None = None) -> Tensor:
    """Return the image with a box to fill in, which is set to 0, mid grey.

    `draw` (B, 4) is uniform, and gives the box a place and sides of 1/4 to 3/4. By default it is the centre.
    """
    if draw is None:
        draw = pixels.new_full((1, 4), 0.5)
    height, width = pixels.shape[2:]
    rows = _span(height, draw[:, 0:1], draw[:, 1:2])
    columns = _span(width, draw[:, 2:3], draw[:, 3:4])
    return pixels.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _span(length: int, size: Tensor, place: Tensor) -> Tensor:
    """Return which of `length` pixels are in the box, as (B, length), for uniform draws (B, 1)."""
    side = 0.25 + size / 2
    centres = (torch.arange(length, device=size.device) + 0.5) / length
    return (centres - place * (1 - side) - side / 2).abs() < side / 2
