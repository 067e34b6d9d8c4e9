"""The command line. Commands import torch only once their arguments have been checked."""

import logging
import signal
import sys
import time

from scoresteer import signals
from scoresteer.errors import UserError
from scoresteer.launch.startup import heavy_imports

with heavy_imports():
    import typer

    from scoresteer.launch import cluster
    from scoresteer.launch.commands import (
        dashboard,
        evaluate,
        export,
        nightly,
        pack,
        sample,
        score,
        status,
        submit,
        train,
        trust,
    )

app = typer.Typer(
    help="Train conditional score models, steer them, and learn which guidance is best.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.demo,
    pack.pack,
    train.train,
    sample.sample,
    evaluate.evaluate,
    score.score,
    export.export,
    submit.submit,
    nightly.nightly,
    status.status,
    trust.trust,
    dashboard.dashboard,
):
    app.command()(command)

GRACE = 20  # seconds in which rank 0 reports an error that all ranks share, and so ends the job


def main() -> None:
    log = logging.getLogger("scoresteer")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.WARNING if cluster.rank() else logging.INFO)
    log.propagate = False
    try:
        app(prog_name="scoresteer")
    except signals.Stopped as stop:
        # Launchers kill every rank once one fails, so only rank 0, which has work left, says that it stopped.
        sys.exit(0 if cluster.rank() else 128 + stop.signal)
    except (UserError, OSError) as error:
        if cluster.rank():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if signals.received == signal.SIGTERM:
                sys.exit(1)
            time.sleep(GRACE)
        sys.exit(f"Error{f' on rank {cluster.rank()}' if cluster.rank() else ''}: {error}")
