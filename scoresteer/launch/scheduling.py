"""The chain of nightly SLURM jobs. Each queues the next with `sbatch --begin`, so no scrontab is needed."""

import hashlib

from scoresteer.errors import UserError
from scoresteer.files import write_text
from scoresteer.launch import slurm
from scoresteer.launch.config import Config, build_config, read_keys
from scoresteer.launch.submitting import fetch
from scoresteer.records.run import Run


def _job_name(run: Run) -> str:
    """The chain's jobs are known by their name, as their ids change every night."""
    place = hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:6]
    return f"nightly-{slurm.plain_name(run.path.name)}-{place}"


def schedule(run: Run, at: str, search: bool) -> str:
    """Queue the first night, in place of any that is waiting. Returns its job's id."""
    slurm.run_command("sbatch", "--version")
    config = (
        Config(**run.describe()["config"])
        if run.identity.exists()
        else build_config(read_keys(str(run.frozen)))
    )
    if config.data and config.data.is_arrays:
        raise UserError(f"Nightly evaluation scores images, and {run.path} trains on arrays.")
    fetch(config.model_copy(update={"evaluation": config.evaluation.model_copy(update={"every": 1})}), run)
    gpus = min(config.slurm.gpus or 0, 1) if config.nightly.gpus is None else config.nightly.gpus
    options = {
        "job-name": _job_name(run),
        "nodes": 1,
        "ntasks": 1,
        "gpus-per-node": gpus,
        "time": config.nightly.time,
    }
    clear = ["scancel", "--me", "--state=PENDING", f"--name={_job_name(run)}"]
    queue = slurm.sbatch_command(run.nightly / "job.sh", "%j.log", f"--begin={at}")
    values = {"run": run.path, "clear": clear, "queue": queue, "search": search}
    script = slurm.script("nightly.sh.jinja", config.slurm, options, **values)
    write_text(run.nightly / "job.sh", script)
    slurm.run_command(*clear)
    return slurm.sbatch(queue)


def cancel(run: Run) -> None:
    # First, so that a job which is starting cannot queue another.
    (run.nightly / "job.sh").unlink(missing_ok=True)
    slurm.run_command("scancel", "--me", f"--name={_job_name(run)}")
