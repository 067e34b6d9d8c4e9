"""`scoresteer nightly`."""

import json as jsonlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from scoresteer.errors import UserError
from scoresteer.launch import processes
from scoresteer.launch.cli.options import Devices, Json, Runs
from scoresteer.launch.startup import heavy_imports
from scoresteer.records.nights import Entry
from scoresteer.records.run import Run, find_runs
from scoresteer.settings.job import Trainer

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
    if at is not None and not re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", at):
        raise UserError(f"--at {at}: give a time of day as HH:MM, such as 02:00.")
    found = find_runs(runs)
    if now:
        _score(found, search, devices, json)
        return
    _schedule(found, None if cancel else at or "02:00", search, json)


def _schedule(runs: list[Run], at: str | None, search: bool, as_json: bool) -> None:
    """Start each run's chain at that time, or end it for None."""
    from scoresteer.launch.slurm import nightly_chain

    jobs: dict[str, str | None] = {}
    failures: list[str] = []
    for run in runs:
        with _noting(failures):
            if at is None:
                nightly_chain.cancel(run)
                jobs[str(run.path)] = None
            else:
                jobs[str(run.path)] = nightly_chain.schedule(run, at, search)
    if as_json:
        print(jsonlib.dumps(jobs))
    else:
        for path, job in jobs.items():
            print(f"{path}: job {job} runs at {at}." if job else f"{path}: cancelled.")
    if failures:
        raise UserError("\n".join(dict.fromkeys(failures)))


def _score(runs: list[Run], search: bool, devices: str, as_json: bool) -> None:
    entries: list[Entry] = []
    failures: list[str] = []
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.jobs.nightly import score_new
        for run in runs:
            with _noting(failures):
                scored, failed = score_new(run, layout.device, search)
                entries += scored
                failures += failed
    if processes.rank() > 0:
        return
    if as_json:
        print(jsonlib.dumps([entry.model_dump() for entry in entries], indent=2))
    else:
        print("\n".join(entry.describe() for entry in entries) or "Nothing new to score.")
    if failures:
        raise UserError("\n".join(failures))
    if any(entry.regression for entry in entries):
        raise typer.Exit(REGRESSION)


@contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    """One run's trouble must not cost the others their night."""
    try:
        yield
    except (UserError, OSError) as error:
        failures.append(str(error))
