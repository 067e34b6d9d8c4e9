"""Training's part in requeueing its job.

The script that `submit` writes decides for itself, from the verdict that rank 0 leaves it. Under any other
script, rank 0 requeues a job that SLURM stopped.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from scoresteer import signals
from scoresteer.errors import UserError, would_repeat
from scoresteer.jobs.failures import explain
from scoresteer.launch import processes
from scoresteer.launch.slurm import commands as slurm
from scoresteer.records.run import Run
from scoresteer.terminal import printable

log = logging.getLogger(__name__)

VERDICT = "SCORESTEER_VERDICT"  # the file that scripts/requeue.sh reads


@contextmanager
def leaving_verdict() -> Iterator[None]:
    """Tell the batch script how training ended. srun's status cannot: it is the highest of any rank's."""
    try:
        yield
    except signals.Stopped as stop:
        if _is_warning(stop):
            _leave("warned", "The time limit was near.")
        else:
            _leave("stopped")
        raise
    except Exception as error:
        cause = explain(error) or f"{type(error).__name__}: {error}"
        _leave("refused" if would_repeat(error) else "failed", cause)
        raise
    _leave("finished")


def _leave(verdict: Literal["finished", "warned", "stopped", "refused", "failed"], cause: str = "") -> None:
    if VERDICT in os.environ and processes.rank() == 0:
        line = printable(" ".join(f"{verdict} {cause}".split()))
        with suppress(OSError):  # the script then takes it for a crash
            Path(os.environ[VERDICT]).write_text(f"{line}\n", "utf-8")


def _is_warning(stop: signals.Stopped) -> bool:
    """Return whether the time warning stopped training, and no cancellation has come since."""
    return stop.signal == signal.SIGUSR1 and signals.received != signal.SIGTERM


def requeue_if_due(run: Run, stop: signals.Stopped) -> None:
    """Requeue a job that has saved at its time limit or at a preemption, unless its script will."""
    if run.was_renamed():  # the job's script would start a second run under the old name
        log.warning("The run has been renamed, so it is not requeued. Resume it with --out %s.", run.path)
        return
    job = slurm.current_job()
    if job is None or VERDICT in os.environ:
        return
    # A requeue or a time limit sends SIGTERM to every process. The commands inherit this block.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
    try:
        ending = slurm.ending_of(job)
        if ending in ("timed out", "preempted") or (ending is None and _is_warning(stop)):
            log.info("Requeueing job %s.", job)
            slurm.requeue(job)
    except UserError as error:
        log.warning("Job %s is not requeued from here, so its script has to do that: %s", job, error)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
