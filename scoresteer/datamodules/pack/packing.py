"""`pack`: any source to shuffled WebDataset shards, with a manifest and an index."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from scoresteer.cache import key_of
from scoresteer.datamodules.pack.converting import CHUNK, Chunk, Converter
from scoresteer.datamodules.pack.encoders import LatentAdder, TextAdder
from scoresteer.datamodules.pack.staging import check_empty, staging
from scoresteer.datamodules.pack.writer import SplitWriter
from scoresteer.datamodules.samples.labels import (
    CLASSES_FILE,
    class_indices,
    read_classes,
    sorted_classes,
    warn_of_lookalikes,
)
from scoresteer.datamodules.samples.names import IMAGE_ROLES
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.shards.manifest import MANIFEST, Manifest, class_counts
from scoresteer.datamodules.shards.survey import Survey
from scoresteer.datamodules.sources.items import File, Item
from scoresteer.datamodules.sources.opening import open_source
from scoresteer.datamodules.stream.progress import progress
from scoresteer.datamodules.stream.workers import MAX_WORKERS, prefetch
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.files import write_text
from scoresteer.host import cores
from scoresteer.settings.data import PACKING_DEFAULTS, Packing
from scoresteer.terminal import printable


class PackResult(Manifest):
    """The manifest of the shards that `pack` wrote, which shows as one line."""

    def summary(self) -> str:
        """Return words such as "90 train and 10 validation samples of 32x32, in 3 classes"."""
        counts = " and ".join(f"{split.count:,} {name}" for name, split in self.splits.items())
        size = "x".join(map(str, self.size)) if self.size else "mixed sizes (set data.size to train)"
        return f"{counts} samples of {size}, in {len(self.classes)} classes"

    def __repr__(self) -> str:
        skipped = f"; {len(self.skipped):,} skipped" if self.skipped else ""
        return f"<PackResult: {self.summary()}{skipped}>"

    __str__ = __repr__


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: int | str | tuple[int, int] | None = None,
    validation: float = PACKING_DEFAULTS.validation,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    autoencoder: str | None = None,
    flip: bool = PACKING_DEFAULTS.flip,
    text_encoder: str | None = None,
    text_length: int = PACKING_DEFAULTS.text_length,
    lossless: bool = PACKING_DEFAULTS.lossless,
    shard_mb: float = PACKING_DEFAULTS.shard_mb,
    max_bad: int | None = None,
    workers: int | None = None,
    seed: int = PACKING_DEFAULTS.seed,
) -> PackResult:
    """Pack images, with any labels, captions, vectors and conditioning images, into WebDataset shards.

    The same source and arguments give the same bytes, for any number of workers.

    Args:
        source: A folder, zip, tar, CSV, TSV, JSONL, IDX or NumPy file, or a folder of shards.
        out: A new or empty folder for the shards.
        size: N, "HxW" or (H, W), to which images are cropped and resized. By default they are unchanged.
        validation: The samples to hold out: a count, or a fraction below 1.
        classes: The class names in index order, or a file of them. By default, the source's `classes.txt`.
        columns: The column or array of each part whose name is not a usual one, as in {"label": "breed"}.
        autoencoder: The hub id or folder of a VAE, to store latents too.
        flip: Whether to store the latents of the mirror images too, which training with `flip` needs.
        text_encoder: The hub id or folder of a text model, to store embeddings of the captions too.
        text_length: The tokens kept of each caption.
        lossless: Whether a large JPEG that had to be resized or turned is stored as PNG.
        shard_mb: The megabytes after which a shard ends.
        max_bad: The unreadable samples to skip before stopping.
        workers: The processes that decode and resize. By default, one for each core.
        seed: The seed of the shuffle, and so of the held-out split.

    Returns:
        The manifest, with `splits[name].count`, `classes`, `size`, and the causes of the `skipped` samples.
    """
    settings = Packing.given(
        {
            "size": size,
            "validation": validation,
            "classes": Path(classes) if isinstance(classes, os.PathLike) else classes,
            "columns": columns or {},
            "autoencoder": autoencoder,
            "flip": flip,
            "text_encoder": text_encoder,
            "text_length": text_length,
            "lossless": lossless,
            "shard_mb": shard_mb,
            "max_bad": max_bad,
            "workers": workers,
            "seed": seed,
        }
    )
    out = Path(out).expanduser()
    check_empty(out)
    packer = _Packer(Path(source), settings)
    with staging(out) as folder:
        result = packer.write(folder)
        if result.classes:
            write_text(folder / CLASSES_FILE, "\n".join(result.classes) + "\n")
        write_text(folder / MANIFEST, result.model_dump_json(indent=2) + "\n")
    return result


class _Packer:
    """One packing of a source. All that can be checked without decoding is checked before `write`."""

    def __init__(self, path: Path, settings: Packing) -> None:
        self.path = path
        self.settings = settings
        self.source = open_source(path, settings.columns)
        self.items = self.source.items
        labels = {item.label for item in self.items if item.label is not None}
        if settings.classes and not labels:
            raise UserError(f"--classes is given, but {path} has no labels.")
        self.classes = self._classes() if labels else []
        self.label_indices = class_indices(labels, self.classes, path)
        self.held_out_count = self._held_out_count()
        self.roles = self._roles()
        self.latents = LatentAdder(settings.autoencoder, settings.flip) if settings.autoencoder else None
        self.text = TextAdder(settings.text_encoder, settings.text_length) if settings.text_encoder else None
        self.budget = Budget(len(self.items), settings.max_bad, "--max-bad")
        self.survey = Survey()

    def write(self, folder: Path) -> PackResult:
        """Write the shards and their indexes into `folder`, and return their manifest."""
        with (
            progress("Packing", len(self.items)) as advance,
            closing(self._writer(folder, "train")) as train,
            closing(self._writer(folder, "validation")) as validation,
        ):
            for chunk in self._converted_chunks():
                self._complete(chunk)
                for number, members in chunk.samples.items():
                    item = self.items[number]
                    is_held_out = item.split == "validation" or validation.count < self.held_out_count
                    writer = validation if is_held_out else train
                    writer.write(f"{number:09d}", self._label_index(item), members)
                advance(CHUNK)
            if not train.count:
                raise UserError(f"No readable image of {self.path} is left to train on.")
            splits = {writer.split: writer.finish() for writer in (train, validation) if writer.count}
        classes = [printable(name) for name in self.classes]
        result = PackResult(
            splits=splits,
            classes=classes,
            class_counts=class_counts(train.index, len(classes)),
            vector_dim=next((len(item.vector) for item in self.items if item.vector is not None), 0),
            latents=self.latents.summary() if self.latents else None,
            text=self.text.summary() if self.text else None,
            skipped=self.budget.causes,
            digest=key_of(train.digest.hexdigest(), classes),
        )
        self.survey.record_in(result)
        return result

    def _writer(self, folder: Path, split: str) -> SplitWriter:
        return SplitWriter(folder, split, self.roles, len(self.items), int(self.settings.shard_mb * 1e6))

    def _label_index(self, item: Item) -> int:
        return -1 if item.label is None else self.label_indices[item.label]

    def _converted_chunks(self) -> Iterator[Chunk]:
        settings = self.settings
        converter = Converter(
            self.items, self._order(), settings.size, settings.lossless, keep_pixels=self.latents is not None
        )
        return prefetch(converter, range(0, len(self.items), CHUNK), self._workers())

    def _complete(self, chunk: Chunk) -> None:
        """Add the chunk's latents and embeddings, and count its images and its unreadable samples."""
        self.survey.merge(chunk.survey)
        if self.latents and chunk.samples:
            self.latents.add(chunk, self.survey, self.items)
        self.budget.spend(chunk.unreadable)
        if self.text:
            self.text.add(chunk)

    def _classes(self) -> list[str]:
        if self.settings.classes:
            return read_classes(self.settings.classes)
        if self.source.classes:
            return self.source.classes
        training = (item for item in self.items if item.split == "train")
        classes = sorted_classes(item.label for item in training if item.label is not None)
        warn_of_lookalikes(classes, self.path)
        return classes

    def _order(self) -> np.ndarray:
        """Return the items' numbers, shuffled."""
        random = Randomness.of(self.settings.seed, torch.arange(len(self.items))).fork("data.pack")
        return random.keys.argsort().numpy()

    def _held_out_count(self) -> int:
        """Return how many of the first samples in the shuffled order are held out."""
        asked = self.settings.validation
        if not asked:
            return 0
        if any(item.split == "validation" for item in self.items):
            raise UserError("The source has a validation split of its own. Leave --validation out.")
        total = len(self.items)
        count = int(asked) if asked >= 1 else round(asked * total)
        if count >= total:
            raise UserError(f"--validation {asked:g} leaves none of {total} samples to train on.")
        return max(count, 1)

    def _roles(self) -> list[str]:
        """Return the members that the index has to place."""
        roles = []
        for role in (*IMAGE_ROLES, "caption", "vector"):
            lacking = [item for item in self.items if getattr(item, role) is None]
            if len(lacking) == len(self.items):
                continue
            if lacking and role in IMAGE_ROLES:
                raise UserError(
                    f"{lacking[0].name} has no {role}, though other samples do. Give every sample one."
                )
            roles.append(role)
        if self.settings.autoencoder:
            roles.append("latent")
        if self.settings.text_encoder:
            if "caption" not in roles:
                raise UserError(f"--text-encoder is given, but {self.path} has no captions.")
            roles.append("text")
        return roles

    def _workers(self) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        if not self.settings.size and not isinstance(self.items[0].image, File):
            return 0  # Arrays that need no resizing convert faster than they could be sent between processes.
        return min(cores(), MAX_WORKERS, len(self.items) // (2 * CHUNK))
