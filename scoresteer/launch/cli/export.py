"""`scoresteer export`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer.errors import UserError
from scoresteer.launch.cli.options import Ema, Step


def export(
    run: Annotated[Path, typer.Argument(help="A run, or one checkpoint file.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    step: Step = None,
    ema: Ema = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA to its base's weights.")] = False,
    with_base: Annotated[
        bool, typer.Option("--with-base", help="Also export the run that an adapter or guide was trained on.")
    ] = False,
) -> None:
    """Write a run's averaged weights as safetensors, with a model card."""
    if out.is_file() or any(out.glob("*")):
        raise UserError(f"{out} already holds files. Choose a new or empty --out.")
    from scoresteer.jobs.export import write_export

    print(f"Exported step {write_export(run, step, out, merge, ema, with_base):,} to {out}.")
