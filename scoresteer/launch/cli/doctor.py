"""`scoresteer doctor`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.doctor import examination as job
from scoresteer.launch.doctor.plan import CHECKS


def doctor(
    folder: Annotated[Path, typer.Argument(help="Where runs will be written. It need not exist.")] = Path(),
    accelerator: Annotated[
        str, typer.Option(help="`cuda` makes it a fault to have no GPU, and `cpu` ignores any.")
    ] = "auto",
    devices: shared.Devices = "auto",
    features: shared.Features = None,
    weights: shared.Weights = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help=f"Run only these, of: {', '.join(CHECKS)}.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Leave these out.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a check counts as hung.")] = job.TIMEOUT,
    json: shared.Json = False,
) -> None:
    """Check this machine, or the allocation of srun or torchrun. Exit with 0 if it is fit to train."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    diagnosis = job.doctor(
        folder,
        accelerator=accelerator,
        devices=devices,
        features=features,
        weights=weights,
        only=only or (),
        skip=skip or (),
        timeout=timeout,
    )
    if processes.rank() > 0:  # its failure would have the launcher kill rank 0 before the report
        return
    print(diagnosis.model_dump_json(indent=2) if json else diagnosis)
    if not diagnosis.fit:
        raise typer.Exit(1)
