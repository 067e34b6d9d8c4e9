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
from scoresteer.networks.weights import digest
from scoresteer.pixels import from_pixels
from scoresteer.settings.data import Packing

_PIXELS_PER_PASS = 2**20  # It bounds the autoencoder's memory.


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_one_size(survey: Survey) -> None:
    """Refuse images that cannot all have latents of one shape."""
    if len(survey.sizes) > 1:
        raise UserError("The images differ in size, and latents need one. Give --size, such as 256.")


class LatentAdder:
    """Adds `latent.npy`: float16 (views, mean and std, C, h, w). The second view is the mirror image."""

    def __init__(self, name: str, mirrored: bool) -> None:
        self.autoencoder = Autoencoder(name).to(_device())
        self.mirrored = mirrored

    def add(self, chunk: Chunk, items: list[Item]) -> None:
        """Give each sample its latent. A sample whose latent overflows becomes an unreadable one."""
        check_one_size(chunk.survey)
        height, width = chunk.pixels[0].shape[:2]
        self.autoencoder.latent_shape((height, width))  # It refuses a size that does not divide.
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
            chunk.latent_moments += (mean.size, mean.sum(), (mean**2 + std**2).sum())
            chunk.samples[number]["latent"] = ("latent.npy", npy_bytes(latent))

    def _encode(self, pixels: Tensor) -> np.ndarray:
        """Return float16 (n, views, 2, C, h, w) from uint8 (n, 3, H, W)."""
        x = from_pixels(pixels)
        views = [x, x.flip(-1)] if self.mirrored else [x]
        posteriors = [torch.stack(self.autoencoder.posterior(view), 1) for view in views]
        return torch.stack(posteriors, 1).half().cpu().numpy()

    def summary(self, size: tuple[int, int], moments: np.ndarray) -> Latents:
        """Return the manifest's entry, from the images' size and the sum of all chunks' `latent_moments`."""
        _, mean, square = moments / moments[0]
        std = round((square - mean**2) ** 0.5, 4)
        shape = self.autoencoder.latent_shape(size)
        return Latents(autoencoder=self.autoencoder.name, shape=shape, std=std, mirrored=self.mirrored)


class TextAdder:
    """Adds `text.npy`: float16 (tokens, D), without padding."""

    def __init__(self, name: str, length: int) -> None:
        self.encoder = TextEncoder(name, length).to(_device())

    def add(self, chunk: Chunk) -> None:
        """Give each sample that has a caption its embedding."""
        captioned = [members for members in chunk.samples.values() if "caption" in members]
        captions = [members["caption"][1].decode() for members in captioned]
        embeddings = self.encoder(captions).half().cpu().numpy()
        chunk.longest_text = embeddings.shape[1]
        for members, embedding in zip(captioned, embeddings, strict=True):
            is_padding = np.isnan(embedding[:, 0])
            members["text"] = ("text.npy", npy_bytes(embedding[~is_padding]))

    def summary(self, longest: int) -> Embeddings:
        """Return the manifest's entry for embeddings of up to so many tokens."""
        return Embeddings(encoder=self.encoder.name, dim=self.encoder.dim, length=longest)


class Encoders:
    """Those of the two that the settings ask for."""

    def __init__(self, settings: Packing) -> None:
        self.latents = LatentAdder(settings.autoencoder, settings.flip) if settings.autoencoder else None
        self.text = TextAdder(settings.text_encoder, settings.text_length) if settings.text_encoder else None

    def complete(self, chunk: Chunk, items: list[Item]) -> None:
        """Add the chunk's latents and embeddings, and drop its pixels."""
        if self.latents and chunk.samples:
            self.latents.add(chunk, items)
        chunk.pixels.clear()
        if self.text:
            self.text.add(chunk)

    def digests(self) -> tuple[str | None, str | None]:
        """Return the hashes of their weights."""
        return (
            digest(self.latents.autoencoder.state_dict()) if self.latents else None,
            digest(self.text.encoder.state_dict()) if self.text else None,
        )
