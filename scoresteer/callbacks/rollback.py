"""Going back to the last good checkpoint of a run that has diverged."""

import logging

import numpy as np

from scoresteer.files import unused
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks.checkpoints import CheckpointData
from scoresteer.optim.divergence import SHORT, Divergence
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run

log = logging.getLogger(__name__)


def resumed_divergence(run: Run, checkpoint: CheckpointData, module: Objective) -> Divergence:
    """Return the state of the watch for divergence at this checkpoint. Before format 3, the log gives it."""
    existing = run.checkpoints()
    if "divergence" in checkpoint:
        divergence = Divergence(**checkpoint["divergence"])
    else:
        divergence = Divergence()
        key = f"train/{module.watched}"
        means = {int(row["step"]): row[key] for row in run.history() if key in row}
        for step in sorted({*means, *existing}):
            if step in means:
                divergence.observe(step, np.full(SHORT, means[step]), module.tolerated_rise())
            if step in existing:
                divergence.new_checkpoint = step
    if divergence.good_checkpoint not in existing and divergence.calm:
        divergence.good_checkpoint = checkpoint["step"]
    return divergence


def roll_back(run: Run, good_step: int) -> str:
    """Rename the checkpoints after `good_step` so that no job or command takes them, and say what is left."""
    later = [path for step, path in run.checkpoints().items() if step > good_step]
    for path in later:
        path.rename(unused(path.with_suffix(".diverged")))
    step = max(run.checkpoints(), default=0)
    for check in Check.readable_in(run.path / FOLDER):
        if check.step > step:  # it would send `sample` and `export` to weights that are gone
            check.delete(run.path / FOLDER)
    renamed = " Later ones were renamed to .diverged." if later else ""
    if step:
        return f"The run resumes from its last good checkpoint, at step {step:,}.{renamed}"
    return f"No checkpoint is from before that, so the run starts over.{renamed}"


def roll_back_for_lower_rate(run: Run, checkpoint: CheckpointData, rate: float) -> bool:
    """Roll back if the job was stopped while its loss was high, and `rate` is lower. Return whether it did.

    At the same rate a job resumes exactly, since a preemption may have come in the middle of a passing spike.
    """
    divergence = Divergence(**checkpoint.get("divergence", {}))
    if divergence.high_since is None or rate >= checkpoint["config"]["optimizer"]["lr"]:
        return False
    outcome = roll_back(run, divergence.good_checkpoint)
    log.warning("The loss has been high since step %d. %s", divergence.high_since, outcome)
    return True
