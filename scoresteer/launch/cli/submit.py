"""`scoresteer submit`."""

import json as jsonlib
from typing import Annotated

import typer

from scoresteer.launch.cli.options import ConfigName, Json, Overrides, RunOut, option
from scoresteer.settings.job import Slurm


def submit(
    config: ConfigName,
    out: RunOut,
    overrides: Overrides = None,
    nodes: Annotated[int | None, option(Slurm, "nodes")] = None,
    gpus: Annotated[int | None, option(Slurm, "gpus")] = None,
    cpus: Annotated[int | None, option(Slurm, "cpus")] = None,
    partition: Annotated[str | None, option(Slurm, "partition")] = None,
    account: Annotated[str | None, option(Slurm, "account")] = None,
    time: Annotated[str | None, option(Slurm, "time")] = None,
    setup: Annotated[list[str] | None, option(Slurm, "setup")] = None,
    directives: Annotated[
        list[str] | None, typer.Option("--directive", help="Such as --directive=--qos=long.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the script, and do nothing else.")
    ] = False,
    doctor: Annotated[
        bool, typer.Option("--doctor", help="Do not train: check the nodes that the job would get.")
    ] = False,
    json: Json = False,
) -> None:
    """Train under SLURM, through preemptions and time limits. KEY=[A,B] makes a job array."""
    from scoresteer.launch.slurm import submit as job

    resources: dict[str, object] = {
        "nodes": nodes,
        "gpus": gpus,
        "cpus": cpus,
        "partition": partition,
        "account": account,
    }
    resources |= {"time": time, "setup": setup, "directives": directives}
    keys = [
        *(overrides or ()),
        *((f"slurm.{key}", value) for key, value in resources.items() if value is not None),
    ]
    submission = job.submit(config, out, keys, dry_run=dry_run, doctor=doctor)
    if dry_run:
        print(submission.script, end="")
    elif doctor and json:
        print(jsonlib.dumps({"job": submission.job, "report": str(submission.report)}))
    elif doctor:
        print(f"Submitted job {submission.job}, which checks its nodes. It reports in {submission.report}.")
    elif json:
        print(jsonlib.dumps({"job": submission.job, "runs": [str(path) for path in submission.runs]}))
    else:
        logs = out.expanduser().absolute() / "slurm"
        print(f"Submitted job {submission.job}, with {len(submission.runs)} run(s). Its logs go to {logs}.")
