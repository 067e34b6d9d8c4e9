"""The chain of nightly SLURM jobs. Each queues the next with `sbatch --begin`, so no scrontab is needed."""

import hashlib

from scoresteer.errors import UserError
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.launch.slurm import commands as slurm
from scoresteer.launch.slurm import resources, setup_lines
from scoresteer.launch.slurm.rehearsal import rehearse, streams_from_hub
from scoresteer.records import contents
from scoresteer.records.run import Run
from scoresteer.settings.config import Config


def _job_name(run: Run) -> str:
    """Return the name by which the chain's jobs are known, as their ids change every night."""
    place = hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:6]
    return f"nightly-{slurm.plain_name(run.path.name)}-{place}"


def schedule(run: Run, at: str, search: bool) -> str:
    """Queue the first night, in place of any that is waiting. Return its job's id."""
    slurm.run_command("sbatch", "--version")
    run.refuse_foreign(run.nightly_script)
    settings = setup_lines.trusted_slurm(run)
    config = Config(**run.describe()["config"]) if run.exists() else build_config(read_keys(str(run.frozen)))
    if config.data and config.data.is_arrays:
        raise UserError(f"Nightly evaluation scores images, and {run.path} trains on arrays.")
    scoring = config.with_value("evaluation.every", 1)  # so that the feature extractor is fetched too
    sizes = rehearse(scoring, run, with_objective=False).sizes
    gpus = min(config.slurm.gpus or 0, 1) if config.nightly.gpus is None else config.nightly.gpus
    options = {
        "job-name": _job_name(run),
        "nodes": 1,
        "ntasks": 1,
        "gpus-per-node": gpus,
        "time": config.nightly.time,
        "mail-type": "FAIL" if config.nightly.mail else None,  # a regression exits with 3
    }
    clear = ["scancel", "--me", "--state=PENDING", f"--name={_job_name(run)}"]
    queue = slurm.sbatch_command(run.nightly_script, "%j.log", f"--begin={at}")
    offline = not streams_from_hub(config)
    values = {"run": run.path, "clear": clear, "queue": queue, "search": search, "offline": offline}

    def script_for(request: resources.Request) -> str:
        return slurm.script("nightly.sh.jinja", settings, options | request.options(), **values)

    script = resources.fitted(resources.for_night(config, gpus, sizes), settings, script_for)
    setup_lines.write_private(run.nightly_script, script)
    slurm.run_command(*clear)
    return slurm.sbatch(queue)


def cancel(run: Run) -> None:
    # First, so that a job which is starting cannot queue another.
    if contents.is_ours(run.nightly_script):
        run.nightly_script.unlink()
    slurm.run_command("scancel", "--me", f"--name={_job_name(run)}")
