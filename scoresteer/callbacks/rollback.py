"""Going back to the last good checkpoint of a run that has diverged."""

import logging

import numpy as np

from scoresteer.files import unused
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks.checkpoints.schema import CheckpointData
from scoresteer.optim.divergence import MOST_PATIENCE, SHORT, Divergence
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run

log = logging.getLogger(__name__)

MOST_LEFT_OUT = 100  # updates, at one rollback
MOST_ROLLBACKS = 2  # within MOST_PATIENCE steps. One more divergence shows that the batches are not to blame


class RolledBack(Exception):
    """Training is to start again from the newest checkpoint that is left. Every rank raises it."""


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


def recover(run: Run, divergence: Divergence) -> str | None:
    """Roll back a run that has diverged. Return None if it may try again, and otherwise what is left of it.

    The next try leaves out the updates from the last step with a calm loss to the first with a high one, as
    Chowdhery et al. (2022) did. Those steps do not depend on which checkpoint is the last good one.
    """
    good = divergence.good_checkpoint
    left_out = run.describe().get("left_out", [])
    window = _to_leave_out(divergence, left_out)
    if window is None:
        outcome = roll_back(run, good)
        # The next job is to have a lower rate, and so needs none of the later ones.
        run.update_identity(left_out=[[first, last] for first, last in left_out if first <= good])
        return outcome
    run.update_identity(left_out=[*left_out, window])
    log.warning(
        "The loss has been high since step %d. %s It leaves out the updates of steps %d to %d.",
        divergence.high_since,
        roll_back(run, good),
        *window,
    )
    return None


def _to_leave_out(divergence: Divergence, left_out: list[list[int]]) -> list[int] | None:
    """Return the first and last step of the updates to blame, or None if leaving them out would not help."""
    if not (divergence.good_checkpoint and divergence.high_since):
        return None
    first = max(divergence.last_calm, divergence.good_checkpoint + 1)
    last = min(max(first, divergence.high_since), first + MOST_LEFT_OUT - 1)
    recent = [(start, end) for start, end in left_out if end > first - MOST_PATIENCE]
    was_tried = any(start <= first and last <= end for start, end in recent)
    return None if was_tried or len(recent) >= MOST_ROLLBACKS else [first, last]


def roll_back(run: Run, good_step: int) -> str:
    """Rename the checkpoints after `good_step` so that no job or command takes them, and say what is left."""
    if not any(step <= good_step for step in run.checkpoints()):
        run.update_identity(has_saved=False)  # the run is meant to start over
    later = [path for step, path in run.checkpoints().items() if step > good_step]
    for path in reversed(later):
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
