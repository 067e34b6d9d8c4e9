"""Talking to SLURM, and writing scripts in which users' values stay data."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from scoresteer.errors import UserError
from scoresteer.settings.job import Slurm

GPU_IDS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
GPU_COUNTS = ("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
# A job that is submitted from within another would take the variables that begin so for its own.
NOT_INHERITED = (
    *GPU_IDS,
    *GPU_COUNTS,
    "SLURM_ARRAY_",
    "SLURM_CPU_BIND",  # srun refuses a mask of cores that the new job does not have
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_",
    "SLURM_STEP_",
    "SLURM_TRES_PER_TASK",  # srun refuses one that disagrees with the job's cores
)


def run_command(*command: str | Path, stdin: str = "") -> str:
    """Run one of SLURM's commands, and return its output."""
    if not shutil.which(command[0]):
        raise UserError(f"`{command[0]}` is not on the PATH. Run this on a node of a SLURM cluster.")
    env = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, check=False)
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


def ending_of(job: str) -> Literal["timed out", "preempted", "other"] | None:
    """Return why SLURM is ending the job, or None if it is not. "preempted" means within its grace time."""
    fields = run_command("squeue", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime,Reason").split()
    if fields[-1:] == ["TimeLimit"]:
        return "timed out"
    if fields[:1] != ["RUNNING"]:
        return "other"
    return None if fields[1] == "N/A" else "preempted"


def requeue(job: str) -> None:
    """Put the job back in the queue, unless it has been cancelled or requeued already."""
    run_command("scontrol", "requeue", "Incomplete", job)
    if ending_of(job) == "timed out":  # `Incomplete` passes over that too
        run_command("scontrol", "requeue", job)


def host_names(hosts: str) -> list[str]:
    """Return the names in a list such as `gpu[07-09,12],big1`. A container has no `scontrol` to ask."""
    names: list[str] = []
    for pattern in re.findall(r"(?:\[.*?]|[^,])+", hosts):
        parts = re.split(r"\[(.*?)]", pattern)  # every second one stood in brackets
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    """Return the numbers of `07-09,12`, with their leading zeros."""
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return numbers


def granted_gpus() -> bool:
    """Return whether this process is in a job that asked SLURM for GPUs."""
    has_ids = any(os.environ.get(name) for name in GPU_IDS)
    return has_ids or any(os.environ.get(name, "0") != "0" for name in GPU_COUNTS)


def plain_name(text: str) -> str:
    """Return the text as the name of a job or folder."""
    return re.sub(r"[^\w.=+-]+", "_", text)[:80]


def script(template: str, settings: Slurm, options: Mapping[str, object], **values: object) -> str:
    """Return an sbatch script. In the template, `| quote` makes a value data for the shell."""
    import jinja2  # not at the top, where it would slow every command's start

    shared = {"partition": settings.partition, "account": settings.account}
    directives = [_directive(name, value) for name, value in {**shared, **options}.items() if value]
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
