"""The command line. Commands import torch only once their arguments have been checked."""

import logging
import signal
import sys
import time
import traceback

from scoresteer import signals
from scoresteer.jobs.failures import explain
from scoresteer.launch.startup import heavy_imports
from scoresteer.watchdog import patient, watch

with heavy_imports():
    import typer

    from scoresteer.launch import processes
    from scoresteer.launch.cli import (
        dashboard,
        doctor,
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
    from scoresteer.terminal import printable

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
    doctor.doctor,
    trust.trust,
    dashboard.dashboard,
):
    app.command()(command)

GRACE = 20  # seconds in which rank 0 reports an error that all ranks share, and so ends the job


class _PlainText(logging.Formatter):
    """Messages quote names from the user's data, whose escape codes a terminal would obey."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    log = logging.getLogger("scoresteer")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainText())
    log.addHandler(handler)
    log.setLevel(logging.WARNING if processes.rank() else logging.INFO)
    log.propagate = False
    watch.last_until_exit()
    try:
        app(prog_name="scoresteer")
    except signals.Stopped as stop:
        sys.exit(processes.exit_status(stop))
    except Exception as error:
        message = explain(error)
        if message is None:
            sys.exit(printable(traceback.format_exc().rstrip()))
        if processes.rank():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if signals.received == signal.SIGTERM:
                sys.exit(1)
            with patient():
                time.sleep(GRACE)
        where = f" on rank {processes.rank()}" if processes.rank() else ""
        sys.exit(f"Error{where}: {printable(message)}")
