"""Talking to SLURM, and writing scripts in which users' values stay data."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from scoresteer.errors import UserError
from scoresteer.settings.job import Slurm

log = logging.getLogger(__name__)

CORES_PER_GPU = 8


def run_command(*command: str | Path) -> str:
    """Run one of SLURM's commands, and return its output."""
    if not shutil.which(command[0]):
        raise UserError(f"`{command[0]}` is not on the PATH. Run this on a node of a SLURM cluster.")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"`{command[0]}` failed: {' '.join(done.stderr.split())}")
    return done.stdout.strip()


def sbatch_command(script: Path, log_name: str, *options: str) -> list[str]:
    """Return the command that submits the script with its log beside it, and prints the job's id.

    The folder is an argument and no #SBATCH line, because a line cannot hold every name.
    """
    if "\\" in str(script):
        raise UserError(
            f"SLURM cannot write logs under {script.parent}: it drops backslashes. Rename the folder."
        )
    output = f"{str(script.parent).replace('%', '%%')}/{log_name}"
    return ["sbatch", "--parsable", f"--output={output}", *options, str(script)]


def sbatch(command: Sequence[str]) -> str:
    return run_command(*command).partition(";")[0]


def current_job() -> str | None:
    env = os.environ
    if "SLURM_ARRAY_JOB_ID" in env:  # the plain id of an array's last member stands for the whole array
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def job_states(jobs: Iterable[str | None]) -> dict[str, str]:
    """Return the state, such as PENDING or RUNNING, of those jobs that are in the queue, by one `squeue`."""
    wanted = {job for job in jobs if job and re.fullmatch(r"[0-9]+(_[0-9]+)?", job)}
    if not wanted:
        return {}
    whole_arrays = ",".join(sorted({job.partition("_")[0] for job in wanted}))
    try:
        lines = run_command("squeue", "--noheader", "--array", "--format=%i %T", f"--jobs={whole_arrays}")
    except UserError:  # there is no SLURM here, or it has forgotten the job
        return {}
    rows = (line.partition(" ") for line in lines.splitlines())
    return {job: state for job, _, state in rows if job in wanted}


def requeue() -> bool:
    """Put this job back in the queue, unless it is already ending: that would revive a cancelled job."""
    job = current_job()
    if job_states([job]).get(str(job)) != "RUNNING":
        return False
    log.info("Requeueing job %s.", job)
    run_command("scontrol", "requeue", str(job))
    return True


def plain_name(text: str) -> str:
    """Return the text as the name of a job or folder."""
    return re.sub(r"[^\w.=+-]+", "_", text)[:80]


def script(template: str, settings: Slurm, options: Mapping[str, object], **values: object) -> str:
    """Return an sbatch script. In the template, `| quote` makes a value data for the shell."""
    import jinja2  # not at the top, where it would slow every command's start

    cpus = settings.cpus or (CORES_PER_GPU if settings.gpus else None)
    shared = {"partition": settings.partition, "account": settings.account, "cpus-per-task": cpus}
    directives = [_directive(name, value) for name, value in {**options, **shared}.items() if value]
    scripts = jinja2.Environment(
        loader=jinja2.PackageLoader("scoresteer.launch.slurm", "scripts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#
    )
    scripts.filters["quote"] = lambda value: shlex.quote(str(value))
    return scripts.get_template(template).render(
        directives=[*directives, *map(_extra, settings.directives)],
        settings=settings,
        cpus=cpus,
        python=sys.executable,
        folder=Path.cwd(),
        **values,
    )


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"--{name}"
    if re.fullmatch(r"[\w.,:@%=+/-]+", str(value)):
        return f"--{name}={value}"
    escaped = re.sub(r"""(["'\\#])""", r"\\\1", str(value))
    return f'--{name}="{escaped}"'


def _extra(option: str) -> str:
    """Return one of the user's own directives, with its value quoted if it has one."""
    match = re.fullmatch(r"--([\w-]+)=(.*)", option)
    return _directive(match[1], match[2]) if match else option
