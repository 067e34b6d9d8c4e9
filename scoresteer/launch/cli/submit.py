"""`scoresteer submit`."""

import json as jsonlib
from typing import Annotated

import typer

from scoresteer.launch.cli.options import ConfigName, Json, Overrides, RunOut, given, option
from scoresteer.launch.config import read_keys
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
    json: Json = False,
) -> None:
    """Train under SLURM, through preemptions and time limits. KEY=[A,B] makes a job array."""
    resources = {f"slurm.{key}": value for key, value in given(Slurm, locals()).items()}
    from scoresteer.launch import sweeps
    from scoresteer.launch.slurm import submit as submitting

    out = out.expanduser().absolute()
    typed = [override.partition("=")[0] for override in overrides or ()]
    keys = submitting.with_setup(read_keys(config, overrides or ()).overridden(resources), config)
    runs = sweeps.expand(keys, out, typed)
    script = submitting.training_script(out, runs)
    if dry_run:
        print(script, end="")
        return
    job = submitting.submit(out, runs, script)
    done = f"Submitted job {job}, with {len(runs)} run(s). Its logs go to {out / 'slurm'}."
    print(jsonlib.dumps({"job": job, "runs": [str(path) for path in runs]}) if json else done)
