"""`scoresteer train` and `scoresteer demo`."""

from pathlib import Path

from scoresteer import signals
from scoresteer.launch import processes
from scoresteer.launch.cli.options import ConfigName, Json, Overrides, RunOut, show_result
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.launch.slurm.requeueing import leaving_verdict
from scoresteer.launch.train import train_here
from scoresteer.records.run import Run


def train(config: ConfigName, out: RunOut, overrides: Overrides = None, json: Json = False) -> None:
    """Train a model, or resume its run if that has a checkpoint."""
    signals.defer(*signals.STOPS)  # from the start: by default they kill
    run = Run(out)
    with leaving_verdict():
        result = train_here(build_config(read_keys(config, overrides or ())), run, is_command=True)
    if processes.rank() == 0:
        show_result(result, run.report, json)


def demo(out: RunOut = Path("runs/demo"), overrides: Overrides = None, json: Json = False) -> None:
    """Train on the bundled Fashion-MNIST images, try a grid of guidance scales, and write a report."""
    train("demo", out, overrides, json)
