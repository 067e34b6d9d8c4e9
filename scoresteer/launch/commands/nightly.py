"""`scoresteer nightly`."""

import json as jsonlib
import re
from typing import Annotated, Any

import typer

from scoresteer.errors import UserError
from scoresteer.launch import cluster
from scoresteer.launch.commands.options import Devices, Json, Runs
from scoresteer.launch.startup import heavy_imports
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
    """Score each checkpoint that has no result yet. A regression sends a W&B alert and exits with 3."""
    if sum((at is not None, now, cancel)) > 1:
        raise UserError("Give only one of --at, --now and --cancel.")
    if at is not None and not re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", at):
        raise UserError(f"--at {at}: give a time of day as HH:MM, such as 02:00.")
    found = find_runs(runs)
    if now:
        _score(found, search, devices, json)
        return
    from scoresteer.launch import scheduling

    jobs, at = {}, at or "02:00"
    for run in found:
        if cancel:
            scheduling.cancel(run)
        jobs[str(run.path)] = None if cancel else scheduling.schedule(run, at, search)
    lines = [f"{run}: job {job} runs at {at}." if job else f"{run}: cancelled." for run, job in jobs.items()]
    print(jsonlib.dumps(jobs) if json else "\n".join(lines))


def _score(runs: list[Run], search: bool, devices: str, as_json: bool) -> None:
    entries: list[dict[str, Any]] = []
    failures: list[str] = []
    with cluster.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.launch.nightly import describe, score_new
        for run in runs:
            try:
                scored, failed = score_new(run, layout.device, search)
                entries, failures = entries + scored, failures + failed
            except UserError as error:  # one run's trouble must not cost the others their night
                failures.append(str(error))
    if cluster.rank() > 0:
        return
    print(
        jsonlib.dumps(entries, indent=2)
        if as_json
        else "\n".join(map(describe, entries)) or "Nothing new to score."
    )
    if failures:
        raise UserError("\n".join(failures))
    if any(entry["regression"] for entry in entries):
        raise typer.Exit(REGRESSION)
