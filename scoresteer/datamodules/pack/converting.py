"""From items to the members of their shards."""

import io
from dataclasses import dataclass, field

import numpy as np
import torch

from scoresteer.datamodules.pack.metadata import stripped
from scoresteer.datamodules.pack.writer import Members
from scoresteer.datamodules.samples.images import Decoded, encode, encode_raw, fit
from scoresteer.datamodules.samples.outliers import check_magnitude
from scoresteer.datamodules.samples.parsing import parse
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.manifest import PICTURES, Embeddings, Latents, Survey
from scoresteer.datamodules.sources.items import File, Item, load
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.text import TextEncoder
from scoresteer.pixels import from_pixels

CHUNK = 64


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@dataclass
class Chunk:
    samples: dict[int, Members] = field(default_factory=dict)  # By the item's number.
    pixels: list[np.ndarray] = field(default_factory=list)  # Only for an autoencoder.
    bad: dict[str, str] = field(default_factory=dict)
    survey: Survey = field(default_factory=Survey)


@dataclass(frozen=True)
class Converter:
    """The part that workers do: `CHUNK` items of `order`, from `start`."""

    items: list[Item]
    order: np.ndarray
    size: tuple[int, int] | None
    lossless: bool
    keep_pixels: bool

    def __call__(self, start: int) -> Chunk:
        chunk = Chunk()
        for number in self.order[start : start + CHUNK].tolist():
            try:
                chunk.samples[number], pictures = self._convert(self.items[number])
            except BadSample as error:
                chunk.bad[self.items[number].name] = str(error)
                continue
            for role, pixels in pictures.items():
                chunk.survey.see(role, pixels)
            if self.keep_pixels:
                chunk.pixels.append(fit(pictures["image"], None, 3))
        return chunk

    def _convert(self, item: Item) -> tuple[Members, dict[str, np.ndarray]]:
        members, pictures = {}, {}
        for role in PICTURES:
            if (picture := getattr(item, role)) is None:
                continue
            try:
                data, decoded = load(picture, self.size)
            except BadSample as error:
                raise error if role == "image" else BadSample(f"its {role} {picture.name}: {error}") from None
            pictures[role] = fit(decoded.pixels, self.size)
            extension, data = self._stored(data, decoded, pictures[role])
            members[role] = (extension if role == "image" else f"{role}.{extension}", data)
        caption = item.caption
        if isinstance(caption, File):
            caption = parse("caption", caption.read(), None)
        if caption and caption.strip():
            members["caption"] = ("txt", caption.strip().replace("\r\n", "\n").encode(errors="replace"))
        if item.vector is not None:
            check_magnitude("vector", item.vector)
            members["vector"] = ("vector.npy", _npy(item.vector))
        return members, pictures

    def _stored(self, data: bytes, decoded: Decoded, pixels: np.ndarray) -> tuple[str, bytes]:
        """Return the extension and bytes of `pixels`: if they serve, the file's own less its metadata."""
        if decoded.extension and pixels is decoded.pixels:
            if decoded.extension == "ppm":
                return encode_raw(pixels)
            kept = stripped(decoded.extension, data)
            if kept:
                return decoded.extension, kept
        return encode(pixels, decoded.lossy and not self.lossless)


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class LatentAdder:
    """Adds `latent.npy`: float16 (views, mean and std, C, h, w). The second view is the mirror image."""

    def __init__(self, name: str, mirrored: bool) -> None:
        self.autoencoder, self.mirrored = Autoencoder(name).to(_device()), mirrored
        self._moments = np.zeros(3)  # The count, and the sums of E z and E z^2.

    def add(self, chunk: Chunk, survey: Survey, items: list[Item]) -> None:
        """A sample whose latent overflows moves to the chunk's bad ones."""
        if len(survey.sizes) > 1:
            raise UserError("The images differ in size, and latents need one. Give --size, such as 256.")
        height, width = chunk.pixels[0].shape[:2]
        self.shape = self.autoencoder.latent_shape((height, width))
        pixels = torch.from_numpy(np.stack(chunk.pixels)).to(_device()).permute(0, 3, 1, 2)
        parts = []
        for part in pixels.split(max(1, 2**20 // (height * width))):
            x = from_pixels(part)
            views = [
                torch.stack(self.autoencoder.posterior(v), 1) for v in (x, x.flip(-1))[: 1 + self.mirrored]
            ]
            parts.append(torch.stack(views, 1).half().cpu().numpy())
        for number, latent in zip(list(chunk.samples), np.concatenate(parts), strict=True):
            try:
                check_magnitude("latent", latent)
            except BadSample as error:
                chunk.bad[items[number].name] = str(error)
                del chunk.samples[number]
                continue
            mean, std = latent.astype(float).swapaxes(0, 1)
            self._moments += (mean.size, mean.sum(), (mean**2 + std**2).sum())
            chunk.samples[number]["latent"] = ("latent.npy", _npy(latent))

    def summary(self) -> Latents:
        _, mean, square = self._moments / self._moments[0]
        std = round((square - mean**2) ** 0.5, 4)
        return Latents(autoencoder=self.autoencoder.name, shape=self.shape, std=std, mirrored=self.mirrored)


class TextAdder:
    """Adds `text.npy`: float16 (tokens, D), without padding."""

    def __init__(self, name: str, length: int) -> None:
        self.encoder, self.longest = TextEncoder(name, length).to(_device()), 1

    def add(self, chunk: Chunk) -> None:
        captioned = [members for members in chunk.samples.values() if "caption" in members]
        embeddings = (
            self.encoder([members["caption"][1].decode() for members in captioned]).half().cpu().numpy()
        )
        self.longest = max(self.longest, embeddings.shape[1])
        for members, embedding in zip(captioned, embeddings, strict=True):
            members["text"] = ("text.npy", _npy(embedding[~np.isnan(embedding[:, 0])]))

    def summary(self) -> Embeddings:
        return Embeddings(encoder=self.encoder.name, dim=self.encoder.dim, length=self.longest)
