"""`scoresteer nightly`."""

import importlib
import json as jsonlib
from pathlib import Path
from typing import Annotated

import typer

from scoresteer.errors import UserError
from scoresteer.launch import nightly as job
from scoresteer.launch import processes
from scoresteer.launch.cli.options import Devices, Json, Runs
from scoresteer.launch.startup import heavy_imports
from scoresteer.records.run import find_runs
from scoresteer.settings.job import Trainer
from scoresteer.terminal import printable

REGRESSION = 3  # the exit status; 1 is an error and 2 a wrong option


def nightly(
    runs: Runs,
    at: Annotated[
        str | None, typer.Option(help="Queue a SLURM job for HH:MM every night. [default: 02:00]")
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="Score once, here: for cron or CI.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the chain of nightly jobs.")] = False,
    search: Annotated[
        bool, typer.Option("--search", help="Find each checkpoint's best cell by successive halving.")
    ] = False,
    devices: Devices = "auto",
    json: Json = False,
) -> None:
    """Score each checkpoint that has no result yet. A regression alerts W&B and exits with 3; SLURM mails."""
    if sum((at is not None, now, cancel)) > 1:
        raise UserError("Give only one of --at, --now and --cancel.")
    if now:
        _score(runs, search, devices, json)
    else:
        _schedule(runs, None if cancel else at or "02:00", search, json)


def _schedule(runs: list[Path], at: str | None, search: bool, as_json: bool) -> None:
    schedule = job.schedule_nightly(*runs, at=at, search=search)
    if as_json:
        print(jsonlib.dumps(schedule.jobs))
    else:
        for path, first in schedule.jobs.items():
            print(printable(f"{path}: job {first} runs at {at}." if first else f"{path}: cancelled."))
    if schedule.failures:
        raise UserError("\n".join(dict.fromkeys(schedule.failures)))


def _score(runs: list[Path], search: bool, devices: str, as_json: bool) -> None:
    find_runs(runs)  # a wrong path need not wait for torch
    settings = processes.with_granted_gpus(Trainer.given({"devices": devices}))
    with processes.joined(settings) as layout:
        with heavy_imports():  # `job.nightly` would import it with the garbage collector on
            importlib.import_module("scoresteer.jobs.nightly")
        night = job.nightly(*runs, search=search, device=layout.device)
    if processes.rank() > 0:
        return
    if as_json:
        print(jsonlib.dumps([entry.model_dump() for entry in night.entries], indent=2))
    else:
        print(printable(str(night)))
    if night.failures:
        raise UserError("\n".join(night.failures))
    if night.regressions:
        raise typer.Exit(REGRESSION)
