"""`submit --doctor`: a short job that checks the nodes which training would get."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from scoresteer.launch.slurm import commands as slurm
from scoresteer.launch.slurm.rehearsal import fetched_features
from scoresteer.settings.config import Config

MINUTES = 20  # enough for three checks to hang


def script(out: Path, config: Config, allocation: Mapping[str, object]) -> str:
    """Return the script that checks what `config` would use. `allocation` has sbatch's options for it."""
    arguments = [
        str(out),
        f"--accelerator={config.trainer.accelerator}",
        f"--devices={config.trainer.devices}",
    ]
    evaluation = config.evaluation
    if evaluation.every:
        arguments.append(f"--features={evaluation.features}")
        if evaluation.weights:
            arguments.append(f"--weights={evaluation.weights}")
    else:
        arguments.append("--skip=features")
    if config.execution.compile is False:
        arguments.append("--skip=compiler")
    if config.wandb.mode != "auto":
        arguments.append("--skip=wandb")
    options = {"job-name": "doctor", **allocation, "time": MINUTES, "no-requeue": True}
    return slurm.script("doctor.sh.jinja", config.slurm, options, arguments=arguments, offline=True)


def queue(config: Config, text: str) -> tuple[str, Path]:
    """Fetch the feature weights as `submit` does, and queue the script. Return the job's id and its log."""
    slurm.run_command("sbatch", "--version")
    here = Path.cwd()
    *command, _ = slurm.sbatch_command(here / "doctor.sh", "doctor-%j.log")
    fetched_features(config)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:  # private, as it holds the setup lines
        file.write(text)
        file.flush()
        job = slurm.sbatch([*command, file.name])
    return job, here / f"doctor-{job}.log"
