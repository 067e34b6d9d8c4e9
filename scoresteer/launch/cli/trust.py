"""`scoresteer trust`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer import trusted
from scoresteer.launch.slurm import setup_lines
from scoresteer.records.run import find_runs


def trust(
    what: Annotated[
        str, typer.Argument(metavar="FILE.py:CLASS|RUN", help="A class, or a run or sweep. Read it first.")
    ],
) -> None:
    """Let someone else's network or objective run, or let your jobs use their run's SLURM lines."""
    folder = Path(what).expanduser()
    if not folder.is_dir():
        print(f"Models and runs with the digest {trusted.trust(what)} may now run {what}.")
        return
    files = [path for run in find_runs([folder]) for path in setup_lines.trust(run)]
    for path in files:
        print(f"Your jobs may now run the SLURM lines of {path}.")
    if not files:
        print(f"{what} has no setup lines or directives. To trust its network, give FILE.py:CLASS.")
