"""The frozen vision model that embeds an IP-Adapter's prompt images."""

import hashlib
import math
from typing import Self

import torch
from torch import Tensor

from scoresteer.errors import UserError
from scoresteer.networks.hardware import encoder_autocast
from scoresteer.networks.vision import Vision

MOST_CACHED = 100_000  # embeddings


class PromptEncoder:
    """Maps pixels (B, C, H, W) to embeddings (B, width). As no module, it is not saved, sharded or copied.

    Args:
        name: Hub id or folder of the vision model.
        size: Side of its input. By default its own; for DINOv2, at most three times `image_side`.
        image_side: The longer side of the prompt images.
    """

    def __init__(self, name: str, size: int | None, image_side: int) -> None:
        self.vision = Vision(name)
        self.cache: dict[bytes, Tensor] = {}
        config = self.vision.model.config
        if size is None and config.model_type.startswith("dinov2"):  # it was trained on small crops too
            patches = math.ceil(3 * image_side / config.patch_size)
            size = min(self.vision.side, patches * config.patch_size)
        if size is not None:
            self.vision.side = size
        try:
            self.width = self(torch.zeros(1, 3, 1, 1)).shape[1]
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"{name} cannot take images of ip_adapter.size={size}. Leave that key out."
            ) from error

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        if not pixels.is_cpu:
            with encoder_autocast(pixels.device, reduced=True):
                return self.vision.to(pixels.device)(pixels).float()
        # On a CPU the encoder can cost more than the training step. Images go through it singly and in
        # float32, so that an embedding does not depend on what was cached, and a resumed run is exact.
        with torch.autocast("cpu", enabled=False):
            return torch.cat([self._cached(image) for image in pixels.float().contiguous().split(1)])

    def _cached(self, image: Tensor) -> Tensor:
        key = hashlib.sha256(image.numpy().data).digest()
        if key in self.cache:
            return self.cache[key]
        embedding = self.vision.cpu()(image).clone()
        if len(self.cache) < MOST_CACHED:
            self.cache[key] = embedding
        return embedding

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
