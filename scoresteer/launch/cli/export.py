"""`scoresteer export`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer.launch.cli.options import Ema, Step
from scoresteer.launch.startup import heavy_imports


def export(
    run: Annotated[Path, typer.Argument(help="A run, or one of its checkpoints.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    step: Step = None,
    ema: Ema = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA to its base's weights.")] = False,
    with_base: Annotated[
        bool, typer.Option("--with-base", help="Also export the run that an adapter or guide was trained on.")
    ] = False,
) -> None:
    """Write a run's averaged weights as safetensors, with a model card."""
    with heavy_imports():
        from scoresteer.jobs import export as job

    exported = job.export(run, out, step=step, ema=ema, merge=merge, with_base=with_base)
    print(f"Exported step {exported.step:,} to {out}.")
