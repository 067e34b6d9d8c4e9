"""`scoresteer train` and `scoresteer demo`."""

import logging
import signal
from pathlib import Path

from scoresteer import signals
from scoresteer.jobs.resume import check_trainable
from scoresteer.launch import processes
from scoresteer.launch.cli.options import ConfigName, Json, Overrides, RunOut, show_result
from scoresteer.launch.config import build_config, read_keys
from scoresteer.launch.preflight import ready
from scoresteer.launch.slurm import commands as slurm
from scoresteer.launch.startup import heavy_imports
from scoresteer.records.run import Run

log = logging.getLogger(__name__)


def train(config: ConfigName, out: RunOut, overrides: Overrides = None, json: Json = False) -> None:
    """Train a model, or resume its run if that has a checkpoint."""
    signals.defer(signal.SIGUSR1, signal.SIGTERM)  # from the start: by default they kill
    run = Run(out)
    run.hold()  # at once: renamed while the data is being opened, a run would otherwise start over
    resolved = ready(build_config(read_keys(config, overrides or ())), run)
    check_trainable(run, resolved)
    with processes.joined(resolved.trainer) as layout:
        with heavy_imports():
            from scoresteer.jobs import training
        try:
            result = training.train(resolved, run, layout, slurm.current_job())
        except signals.Stopped as stop:
            if processes.rank() == 0:
                _requeue(run, stop)
            raise
    if processes.rank() == 0:
        show_result(result, run.report, json)


def demo(out: RunOut = Path("runs/demo"), overrides: Overrides = None, json: Json = False) -> None:
    """Train on the bundled Fashion-MNIST images, try a grid of guidance scales, and write a report."""
    train("demo", out, overrides, json)


def _requeue(run: Run, stop: signals.Stopped) -> None:
    """Requeue a job that was warned of its time limit, unless it has been cancelled since."""
    if stop.signal != signal.SIGUSR1 or signals.received == signal.SIGTERM:
        return
    if run.was_renamed():  # the job's script would start a second run under the old name
        log.warning("The run has been renamed, so it is not requeued. Resume it with --out %s.", run.path)
    else:
        slurm.requeue()
