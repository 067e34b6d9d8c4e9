"""The sizes, channels and pixel statistics of a dataset's images."""

from typing import Self

import numpy as np

from scoresteer.datamodules.shards.manifest import Manifest


class Survey:
    """What is known of the images that were shown to it."""

    def __init__(self) -> None:
        self.sizes: set[tuple[int, int]] = set()
        self.channels: dict[str, int] = {}  # By role, the most that any image has.
        self.histogram = np.zeros(256, np.int64)

    def see(self, role: str, pixels: np.ndarray) -> None:
        """Count one image of uint8 (H, W, C). Conditioning images count for their channels alone."""
        height, width, channels = pixels.shape
        self._see_channels(role, channels)
        if role == "image":
            self.sizes.add((height, width))
            weight = 3 // channels  # A grey image counts as it would in colour.
            self.histogram += np.bincount(pixels.ravel(), minlength=256) * weight

    def _see_channels(self, role: str, channels: int) -> None:
        self.channels[role] = max(self.channels.get(role, 1), channels)

    def merge(self, other: Self) -> None:
        """Count all that another survey has seen."""
        self.sizes |= other.sizes
        for role, channels in other.channels.items():
            self._see_channels(role, channels)
        self.histogram += other.histogram

    def record_in(self, manifest: Manifest) -> None:
        """Set the manifest's `size`, `channels`, `mean` and `std`."""
        levels = np.linspace(-1, 1, 256)
        mean = np.average(levels, weights=self.histogram)
        std = np.average((levels - mean) ** 2, weights=self.histogram) ** 0.5
        manifest.size = next(iter(self.sizes)) if len(self.sizes) == 1 else None
        manifest.channels = dict(self.channels)
        manifest.mean = float(round(mean, 6))
        manifest.std = float(round(std, 6))
