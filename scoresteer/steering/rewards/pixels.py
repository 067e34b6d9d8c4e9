"""Rewards computed from pixels alone."""

from functools import cache
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2 import functional as images

from scoresteer.errors import UserError
from scoresteer.pixels import to_pixels
from scoresteer.steering.reward import Reward


def read_image(path: str) -> Tensor:
    """Return the file as (4, H, W) in [0, 1]: red, green, blue and opacity."""
    try:
        with Image.open(Path(path).expanduser(), formats=("PNG", "JPEG", "WEBP", "GIF")) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
                image = Image.fromarray((np.array(image) / 257).round().astype(np.uint8))
            return images.pil_to_tensor(image.convert("RGBA")) / 255
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}. Give a PNG, JPEG or WebP file.") from error


def check_images(x: Tensor) -> None:
    if x.ndim != 4 or x.shape[1] not in (1, 3):
        raise UserError(
            f"This reward takes images of 1 or 3 channels, not samples of shape {tuple(x.shape[1:])}."
        )


def _fit(image: Tensor, shape: torch.Size) -> Tensor:
    """Return the middle of an RGB image, at the channels and size of `shape`."""
    zoom = max(shape[1] / image.shape[1], shape[2] / image.shape[2])
    image = images.resize(image, [round(zoom * side) for side in image.shape[1:]])
    if shape[0] == 1:
        image = images.rgb_to_grayscale(image)
    return images.center_crop(image, list(shape[1:]))


def inpaint(image: str, mask: str | None = None) -> Reward:
    """Return the reward -|x - image|^2 / 2 over the known pixels. The temperature is then their variance.

    The part to fill in is white in the mask or, without one, transparent in the image.
    """
    pixels = read_image(image)
    opacity = 1 - read_image(mask)[:3] if mask else pixels[3:].expand(3, -1, -1)
    if not 0 < (opacity > 0.5).float().mean() < 1:
        raise UserError(
            f"{mask or image} marks all pixels or none to fill in. Make those pixels transparent, or give "
            "inpaint:IMAGE,MASK with them white and the rest black."
        )

    @cache
    def measurement(shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # the cache outlives the caller's mode
            target = 2 * _fit(pixels[:3], shape).to(device) - 1
            # A pixel is known only if none of the hole was blended into it.
            known = _fit((opacity > 0.5).float(), shape).to(device) > 0.99
        return target, known

    def agreement(x: Tensor) -> Tensor:
        check_images(x)
        target, known = measurement(x.shape[1:], x.device)
        return -((x - target) * known).square().flatten(1).sum(1) / 2

    return Reward(agreement, bound=0.0)


def jpeg() -> Reward:
    """Return the reward of minus the kilobytes of a JPEG of quality 95 (Black et al., 2024).

    It has no gradient.
    """

    def compressibility(x: Tensor) -> Tensor:
        check_images(x)
        pixels = to_pixels(x.detach().cpu()).permute(0, 2, 3, 1).contiguous().numpy()
        kind = ("GRAY", "Gray") if x.shape[1] == 1 else ("RGB", "420")
        return torch.tensor([-len(simplejpeg.encode_jpeg(image, 95, *kind)) / 1000 for image in pixels])

    return Reward(compressibility, bound=0.0)
