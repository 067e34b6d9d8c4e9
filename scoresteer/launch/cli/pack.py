"""`scoresteer pack`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer.errors import UserError
from scoresteer.launch.cli.options import Json, given, option
from scoresteer.settings.data import Packing
from scoresteer.terminal import printable


def pack(
    source: Annotated[Path, typer.Argument(help="A folder, zip, tar, CSV, TSV, JSONL, IDX or NumPy file.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the shards.")],
    size: Annotated[str | None, option(Packing, "size")] = None,
    validation: Annotated[float | None, option(Packing, "validation")] = None,
    classes: Annotated[Path | None, option(Packing, "classes")] = None,
    column: Annotated[list[str] | None, typer.Option(help="PART=HEADER, such as label=breed.")] = None,
    autoencoder: Annotated[str | None, option(Packing, "autoencoder")] = None,
    flip: Annotated[bool, option(Packing, "flip")] = False,
    text_encoder: Annotated[str | None, option(Packing, "text_encoder")] = None,
    text_length: Annotated[int | None, option(Packing, "text_length")] = None,
    lossless: Annotated[bool, option(Packing, "lossless")] = True,
    shard_mb: Annotated[float | None, option(Packing, "shard_mb")] = None,
    max_bad: Annotated[int | None, option(Packing, "max_bad")] = None,
    workers: Annotated[int | None, option(Packing, "workers")] = None,
    seed: Annotated[int | None, option(Packing, "seed")] = None,
    json: Json = False,
) -> None:
    """Pack images, with any labels, captions, vectors and control images, into WebDataset shards."""
    settings = given(Packing, locals())
    if any("=" not in pair for pair in column or ()):
        raise UserError("--column takes PART=HEADER, such as --column label=breed.")
    settings["columns"] = dict(pair.split("=", 1) for pair in column or ())

    from scoresteer.datamodules.pack import packing

    manifest = packing.pack(source, out, **settings)
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    counts = " and ".join(f"{split.count:,} {name}" for name, split in manifest.splits.items())
    size = "x".join(map(str, manifest.size)) if manifest.size else "mixed sizes (set data.size to train)"
    folder = printable(str(out))
    print(f"Packed {counts} samples of {size}, in {len(manifest.classes)} classes, into {folder}.")
    if manifest.skipped:
        print(f"Skipped {len(manifest.skipped)} unreadable samples; {folder}/manifest.json lists them.")
