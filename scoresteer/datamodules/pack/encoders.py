"""Adding latents and text embeddings to converted samples, on an accelerator if there is one."""

import numpy as np
import torch
from torch import Tensor

from scoresteer.datamodules.pack.converting import Chunk
from scoresteer.datamodules.samples.outliers import check_magnitude
from scoresteer.datamodules.samples.parsing import npy_bytes
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.manifest import Embeddings, Latents
from scoresteer.datamodules.shards.survey import Survey
from scoresteer.datamodules.sources.items import Item
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.text import TextEncoder
from scoresteer.pixels import from_pixels

_PIXELS_PER_PASS = 2**20  # It bounds the autoencoder's memory.


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class LatentAdder:
    """Adds `latent.npy`: float16 (views, mean and std, C, h, w). The second view is the mirror image."""

    def __init__(self, name: str, mirrored: bool) -> None:
        self.autoencoder = Autoencoder(name).to(_device())
        self.mirrored = mirrored
        self._moments = np.zeros(3)  # The count, and the sums of E z and E z^2.

    def add(self, chunk: Chunk, survey: Survey, items: list[Item]) -> None:
        """Give each sample its latent. A sample whose latent overflows becomes an unreadable one."""
        if len(survey.sizes) > 1:
            raise UserError("The images differ in size, and latents need one. Give --size, such as 256.")
        height, width = chunk.pixels[0].shape[:2]
        self.shape = self.autoencoder.latent_shape((height, width))
        pixels = torch.from_numpy(np.stack(chunk.pixels)).to(_device()).permute(0, 3, 1, 2)
        parts = pixels.split(max(1, _PIXELS_PER_PASS // (height * width)))
        latents = np.concatenate([self._encode(part) for part in parts])
        for number, latent in zip(list(chunk.samples), latents, strict=True):
            try:
                check_magnitude("latent", latent)
            except BadSample as error:
                chunk.unreadable[items[number].name] = str(error)
                del chunk.samples[number]
                continue
            mean, std = latent.astype(float).swapaxes(0, 1)
            self._moments += (mean.size, mean.sum(), (mean**2 + std**2).sum())
            chunk.samples[number]["latent"] = ("latent.npy", npy_bytes(latent))

    def _encode(self, pixels: Tensor) -> np.ndarray:
        """Return float16 (n, views, 2, C, h, w) from uint8 (n, 3, H, W)."""
        x = from_pixels(pixels)
        views = [x, x.flip(-1)] if self.mirrored else [x]
        posteriors = [torch.stack(self.autoencoder.posterior(view), 1) for view in views]
        return torch.stack(posteriors, 1).half().cpu().numpy()

    def summary(self) -> Latents:
        """Return the manifest's entry for the latents so far."""
        _, mean, square = self._moments / self._moments[0]
        std = round((square - mean**2) ** 0.5, 4)
        return Latents(autoencoder=self.autoencoder.name, shape=self.shape, std=std, mirrored=self.mirrored)


class TextAdder:
    """Adds `text.npy`: float16 (tokens, D), without padding."""

    def __init__(self, name: str, length: int) -> None:
        self.encoder = TextEncoder(name, length).to(_device())
        self._longest = 1

    def add(self, chunk: Chunk) -> None:
        """Give each sample that has a caption its embedding."""
        captioned = [members for members in chunk.samples.values() if "caption" in members]
        captions = [members["caption"][1].decode() for members in captioned]
        embeddings = self.encoder(captions).half().cpu().numpy()
        self._longest = max(self._longest, embeddings.shape[1])
        for members, embedding in zip(captioned, embeddings, strict=True):
            is_padding = np.isnan(embedding[:, 0])
            members["text"] = ("text.npy", npy_bytes(embedding[~is_padding]))

    def summary(self) -> Embeddings:
        """Return the manifest's entry for the embeddings so far."""
        return Embeddings(encoder=self.encoder.name, dim=self.encoder.dim, length=self._longest)
