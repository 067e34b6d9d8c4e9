"""The description of a dataset, and the index that places each sample's members in the shards."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, field_validator

from scoresteer.terminal import printable

MANIFEST = "manifest.json"
UNFINISHED = "scoresteer-unfinished"  # The folder in which `pack` works.
FORMAT, VERSION = "scoresteer-shards", 1
PICTURES = ("image", "control", "prompt_image")
HEAD_BYTES = 2**14  # The start of a shard, whose hash tells it from another of its size.
LABEL_MEMBER = "label_member"  # In the index of other people's shards: where a label lies, and its CRC-32.


class Shard(BaseModel, frozen=True):
    name: str  # A file beside the manifest or, in the index of other people's shards, a full location.
    bytes: int
    stamp: str  # Changes with the content.
    head: str = ""  # The hash of its first `HEAD_BYTES`. Packs of release 0.2.0 and before have none.


class Split(BaseModel):
    count: int
    shards: list[Shard]
    index_hash: str = ""  # Of the index's rows. Packs of release 0.2.0 and before have none.


class Latents(BaseModel):
    autoencoder: str
    shape: tuple[int, int, int]
    std: float
    mirrored: bool


class Embeddings(BaseModel):
    encoder: str
    dim: int
    length: int


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    splits: dict[str, Split]  # "train" and, if there is one, "validation".
    classes: list[str]
    class_counts: list[int]
    size: tuple[int, int] | None = None  # None if sizes are mixed.
    channels: dict[str, int] = {}  # Of each kind of picture.
    mean: float = 0.0  # Of pixels in [-1, 1].
    std: float = 0.0
    vector_dim: int = 0
    latents: Latents | None = None
    text: Embeddings | None = None
    json_keys: dict[str, str] = {}  # For what lies inside a JSON member.
    skipped: dict[str, str] = {}
    digest: str

    @field_validator("classes")
    @classmethod
    def _printable(cls, classes: list[str]) -> list[str]:
        return [printable(name) for name in classes]


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def index_type(roles: Iterable[str]) -> np.dtype:
    """A row per sample: its shard, its label or -1, and each member's offset and size (0 if it has none)."""
    span = [("at", "<u8"), ("size", "<u4")]
    members = [(role, [*span, ("checksum", "<u4")] if role == LABEL_MEMBER else span) for role in roles]
    return np.dtype([("shard", "<u4"), ("label", "<i4"), *members])


def roles_of(index: np.ndarray) -> tuple[str, ...]:
    """Return the members that an index places."""
    return (index.dtype.names or ())[2:]


def class_counts(index: np.ndarray, classes: int) -> list[int]:
    return np.bincount(index["label"] + 1, minlength=classes + 1)[1:].tolist()


class Survey:
    """The sizes, channels and pixel statistics of the pictures shown to it."""

    def __init__(self) -> None:
        self.sizes: set[tuple[int, ...]] = set()
        self.channels: dict[str, int] = {}
        self.histogram = np.zeros(256, np.int64)

    def see(self, role: str, pixels: np.ndarray) -> None:
        self.channels[role] = max(self.channels.get(role, 1), pixels.shape[2])
        if role == "image":
            self.sizes.add(pixels.shape[:2])
            self.histogram += np.bincount(pixels.ravel(), minlength=256) * (3 // pixels.shape[2])

    def merge(self, other: "Survey") -> None:
        self.sizes |= other.sizes
        self.channels |= {role: max(n, self.channels.get(role, 1)) for role, n in other.channels.items()}
        self.histogram += other.histogram

    def findings(self) -> dict:
        """The manifest's fields `size`, `channels`, `mean` and `std`."""
        levels = np.linspace(-1, 1, 256)
        mean = np.average(levels, weights=self.histogram)
        std = np.average((levels - mean) ** 2, weights=self.histogram) ** 0.5
        size = next(iter(self.sizes)) if len(self.sizes) == 1 else None
        return {"size": size, "channels": self.channels, "mean": round(mean, 6), "std": round(std, 6)}
