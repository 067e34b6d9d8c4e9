"""A tensor of images, read as an `ImageSet` is, so that it can be scored."""

import numpy as np
import torch
from torch import Tensor

from scoresteer.datamodules.data_info import ImageSetInfo
from scoresteer.datamodules.samples.images import fit
from scoresteer.errors import UserError
from scoresteer.networks.weights import digest, short_hash

MOST_CLASSES = 1_000_000


class TensorSet:
    """uint8 images (N, 1 or 3, H, W) in colour, cropped and resized to `size` as `pack` would.

    `labels` (N,) are class indices, with -1 for none.
    """

    def __init__(self, pixels: Tensor, labels: Tensor | None, size: tuple[int, int] | None) -> None:
        count = len(pixels)
        self.pixels = pixels
        self.size = size or (pixels.shape[2], pixels.shape[3])
        self.labels = torch.full((count,), -1) if labels is None else _checked(labels, count)
        classes = [str(k) for k in range(max(self.labels.tolist(), default=-1) + 1)]
        self.info = ImageSetInfo(count, (3, *self.size), classes, self._fingerprint)

    def _fingerprint(self) -> str:
        contents = digest({"pixels": self.pixels, "labels": self.labels})
        return short_hash(contents, self.pixels.shape, self.size)

    def labels_at(self, indices: Tensor) -> Tensor:
        """Return the labels (n,) of these images, with -1 for none."""
        return self.labels[indices]

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return uint8 pixels (n, 3, H, W), and labels (n,) with -1 for none."""
        pixels = self.pixels[indices]
        if pixels.shape[2:] != self.size:
            fitted = [fit(image, self.size) for image in pixels.permute(0, 2, 3, 1).cpu().numpy()]
            pixels = torch.from_numpy(np.stack(fitted)).permute(0, 3, 1, 2)
        return pixels.expand(-1, 3, -1, -1), self.labels[indices]


def _checked(labels: Tensor, count: int) -> Tensor:
    if labels.shape != (count,) or labels.is_floating_point():
        raise UserError(
            f"Give one whole number as the label of each of the {count} images; got {labels.dtype} of shape "
            f"{tuple(labels.shape)}."
        )
    labels = labels.long().cpu()
    if ((labels < -1) | (labels >= MOST_CLASSES)).any():
        raise UserError(f"Labels should be class indices below {MOST_CLASSES:,}, or -1 for none.")
    return labels
