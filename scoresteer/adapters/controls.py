"""Controls that an image gives of itself. Images and controls are (B, C, H, W) in [-1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def edges(pixels: Tensor) -> Tensor:
    """The brightness's Sobel gradient in size: -1 where it is flat, 1 from a step of half the range."""
    grey = F.pad(pixels.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    across, down = grey[..., 2:] - grey[..., :-2], grey[..., 2:, :] - grey[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return (torch.hypot(across, down) / 2 - 1).clamp(max=1)


def lowres(pixels: Tensor, factor: int) -> Tensor:
    """Each square of `factor` pixels replaced by its mean."""
    means = F.avg_pool2d(pixels, factor, ceil_mode=True)
    return F.interpolate(means, scale_factor=factor)[..., : pixels.shape[2], : pixels.shape[3]]


def mask(pixels: Tensor, draw: Tensor | None = None) -> Tensor:
    """The image with a box to fill in set to 0, which is mid grey.

    `draw` (B, 4) is uniform, and gives the box a place and sides of 1/4 to 3/4. By default it is the centre.
    """
    draw = pixels.new_full((1, 4), 0.5) if draw is None else draw
    inside = []
    for length, (side, place) in zip(pixels.shape[2:], draw.T.reshape(2, 2, -1, 1), strict=True):
        side, centres = 0.25 + side / 2, (torch.arange(length, device=pixels.device) + 0.5) / length
        inside.append((centres - place * (1 - side) - side / 2).abs() < side / 2)
    return pixels.masked_fill(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)
