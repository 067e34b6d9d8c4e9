"""`pack`: any source to shuffled WebDataset shards, with a manifest and an index."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from scoresteer.cache import key_of
from scoresteer.datamodules.pack.converting import CHUNK, Converter, LatentAdder, TextAdder
from scoresteer.datamodules.pack.writer import SplitWriter
from scoresteer.datamodules.samples.labels import CLASSES_FILE, class_indices, read_classes, sorted_classes
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.shards.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    Survey,
    class_counts,
)
from scoresteer.datamodules.sources.items import File, Item
from scoresteer.datamodules.sources.opening import open_source
from scoresteer.datamodules.sources.trees import is_litter
from scoresteer.datamodules.stream.progress import progress
from scoresteer.datamodules.stream.workers import prefetch
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.files import write_text
from scoresteer.host import cores
from scoresteer.settings.data import Packing
from scoresteer.terminal import printable


def pack(source: str | Path, out: str | Path, **settings: Any) -> Manifest:
    """Pack a folder, zip, tar, table, IDX or NumPy file into the new or empty folder `out`.

    `settings` are those of `scoresteer.settings.data.Packing`. The result is reproducible.
    """
    options, out = Packing(**settings), Path(out).expanduser()
    _check_empty(out)
    opened = open_source(source, options.columns)
    items = opened.items
    labels = {item.label for item in items if item.label is not None}
    trained = sorted_classes(item.label for item in items if item.label is not None and item.split == "train")
    classes = read_classes(options.classes) if options.classes else opened.classes or trained
    if options.classes and not labels:
        raise UserError(f"--classes is given, but {source} has no labels.")
    numbers = class_indices(labels, classes, source)
    order, held_out = _shuffle(items, options)
    roles = _roles(items, options, source)
    latents = LatentAdder(options.autoencoder, options.flip) if options.autoencoder else None
    text = TextAdder(options.text_encoder, options.text_length) if options.text_encoder else None
    converter = Converter(items, order, options.size, options.lossless, keep_pixels=bool(latents))
    budget, survey = Budget(len(items), options.max_bad, "--max-bad"), Survey()

    with _staging(out) as folder, progress("Packing", len(items)) as advance, ExitStack() as stack:
        train, validation = (
            stack.enter_context(
                closing(SplitWriter(folder, split, roles, len(items), int(options.shard_mb * 1e6)))
            )
            for split in ("train", "validation")
        )
        for chunk in prefetch(converter, range(0, len(items), CHUNK), _workers(items, options)):
            survey.merge(chunk.survey)
            if latents and chunk.samples:
                latents.add(chunk, survey, items)
            budget.spend(chunk.bad)
            if text:
                text.add(chunk)
            for number, members in chunk.samples.items():
                item = items[number]
                writer = validation if item.split == "validation" or validation.count < held_out else train
                writer.write(f"{number:09d}", numbers.get(item.label or "", -1), members)
            advance(CHUNK)
        if not train.count:
            raise UserError(f"No readable image of {source} is left to train on.")
        classes = [printable(name) for name in classes] if labels else []
        manifest = Manifest(
            splits={writer.split: writer.finish() for writer in (train, validation) if writer.count},
            classes=classes,
            class_counts=class_counts(train.index, len(classes)),
            vector_dim=next((len(item.vector) for item in items if item.vector is not None), 0),
            latents=latents.summary() if latents else None,
            text=text.summary() if text else None,
            skipped=budget.causes,
            digest=key_of(train.digest.hexdigest(), classes),
            **survey.findings(),
        )
        if classes:
            write_text(folder / CLASSES_FILE, "\n".join(classes) + "\n")
        write_text(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
    return manifest


def _shuffle(items: Sequence[Item], options: Packing) -> tuple[np.ndarray, int]:
    """The order in which items are written, and how many of the first are held out."""
    held_out = int(options.validation) if options.validation >= 1 else round(options.validation * len(items))
    if options.validation and any(item.split == "validation" for item in items):
        raise UserError("The source has a validation split of its own. Leave --validation out.")
    if held_out >= len(items):
        raise UserError(
            f"--validation {options.validation:g} leaves none of {len(items)} samples to train on."
        )
    keys = Randomness.of(options.seed, torch.arange(len(items))).fork("data.pack").keys
    return keys.argsort().numpy(), max(held_out, options.validation > 0)


def _roles(items: Sequence[Item], options: Packing, source: object) -> list[str]:
    parts = ("image", "control", "prompt_image", "caption", "vector")
    roles = [role for role in parts if any(getattr(item, role) is not None for item in items)]
    for role in {"control", "prompt_image"}.intersection(roles):
        if lacking := next((item for item in items if getattr(item, role) is None), None):
            raise UserError(f"{lacking.name} has no {role}, though other samples do. Give every sample one.")
    if options.text_encoder and "caption" not in roles:
        raise UserError(f"--text-encoder is given, but {source} has no captions.")
    return roles + ["latent"] * bool(options.autoencoder) + ["text"] * bool(options.text_encoder)


def _workers(items: Sequence[Item], options: Packing) -> int:
    """Arrays that need no resizing convert faster than they could be sent between processes."""
    if options.workers is not None:
        return options.workers
    return (
        min(cores(), 16, len(items) // (2 * CHUNK)) if options.size or isinstance(items[0].image, File) else 0
    )


def _leftovers(out: Path) -> list[Path]:
    """What an interrupted pack had already moved into place."""
    ours = re.compile(r"(train|validation)(-\d{6}\.tar|\.index\.npy)|classes\.txt")
    interrupted = (out / UNFINISHED / MANIFEST).exists()
    return [path for path in out.iterdir() if interrupted and ours.fullmatch(path.name)]


def _check_empty(out: Path) -> None:
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a new or empty folder.")
    if out.is_dir():
        ours = {*_leftovers(out), out / UNFINISHED}
        if others := [path.name for path in out.iterdir() if path not in ours and not is_litter(path.name)]:
            raise UserError(
                f"--out {out} already holds {printable(min(others))}. Give a new or empty folder."
            )


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder whose files move into `out` at the end, the manifest last. Until then loaders refuse `out`."""
    folder = out / UNFINISHED
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=0):
            _check_empty(out)
            for path in (*_leftovers(out), *folder.glob("[!.]*")):
                path.unlink()
            try:
                yield folder
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            for path in sorted(folder.glob("[!.]*"), key=lambda path: path.name == MANIFEST):
                path.replace(out / path.name)
            # On NFS the open lock lingers as a .nfs file, so the folder can go only once that is closed.
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()
    except Timeout:
        raise UserError(f"Another pack is writing to {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}.") from None
