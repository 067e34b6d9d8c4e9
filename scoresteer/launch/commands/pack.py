"""`scoresteer pack`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scoresteer.errors import UserError
from scoresteer.settings.data import Packing


def _option(setting: str, *flags: str) -> Any:
    return typer.Option(*flags, help=Packing.model_fields[setting].description, show_default=False)


def pack(
    source: Annotated[Path, typer.Argument(help="A folder, zip, tar, CSV, TSV, JSONL, IDX or NumPy file.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the shards.")],
    size: Annotated[str | None, _option("size")] = None,
    validation: Annotated[float | None, _option("validation")] = None,
    classes: Annotated[Path | None, _option("classes")] = None,
    column: Annotated[list[str] | None, typer.Option(help="PART=HEADER, such as label=breed.")] = None,
    autoencoder: Annotated[str | None, _option("autoencoder")] = None,
    flip: Annotated[bool, _option("flip", "--flip")] = False,
    text_encoder: Annotated[str | None, _option("text_encoder")] = None,
    text_length: Annotated[int | None, _option("text_length")] = None,
    lossless: Annotated[bool, _option("lossless", "--lossless")] = False,
    shard_mb: Annotated[float | None, _option("shard_mb")] = None,
    max_bad: Annotated[int | None, _option("max_bad")] = None,
    workers: Annotated[int | None, _option("workers")] = None,
    seed: Annotated[int | None, _option("seed")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Pack images, with any labels, captions, vectors and control images, into WebDataset shards."""
    settings = {
        key: value for key, value in locals().items() if key in Packing.model_fields and value is not None
    }
    if any("=" not in pair for pair in column or ()):
        raise UserError("--column takes PART=HEADER, such as --column label=breed.")
    settings["columns"] = dict(pair.split("=", 1) for pair in column or ())
    Packing(**settings)  # A mistake is answered before torch is imported.

    from scoresteer.datamodules import packing

    manifest = packing.pack(source, out, **settings)
    if json:
        print(manifest.model_dump_json(indent=2))
        return
    counts = " and ".join(f"{split.count:,} {name}" for name, split in manifest.splits.items())
    size = "x".join(map(str, manifest.size)) if manifest.size else "mixed sizes (set data.size to train)"
    print(f"Packed {counts} samples of {size}, in {len(manifest.classes)} classes, into {out}.")
    if manifest.skipped:
        print(f"Skipped {len(manifest.skipped)} unreadable samples; {out / 'manifest.json'} lists them.")
