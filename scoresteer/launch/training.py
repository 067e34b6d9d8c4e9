"""Assembling and running a training job."""

import logging
import signal
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from scoresteer import ranks, signals
from scoresteer.callbacks.checkpoints import Checkpoints
from scoresteer.callbacks.grid import GuidanceGrid
from scoresteer.callbacks.mirror import mirrored
from scoresteer.callbacks.monitor import MetricsFile, Monitor
from scoresteer.callbacks.preemption import Deadline, Preemption, vote
from scoresteer.datamodules.prompts import Prompts
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.progress import console
from scoresteer.evaluation.report import write_report
from scoresteer.evaluation.tables import terminal_table
from scoresteer.launch import slurm
from scoresteer.launch.cluster import Layout
from scoresteer.launch.config import Config
from scoresteer.launch.resume import take_over
from scoresteer.launch.tasks import build_model, data_of, prepared, task_of
from scoresteer.launch.trainer import check_keys, make_trainer
from scoresteer.networks import checkpoints
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.model import Signature

log = logging.getLogger(__name__)


def train(config: Config, run: Run, layout: Layout) -> Result | None:
    """Start or resume the run, and return its last grid. Every rank must call it."""
    check_keys(config.trainer)
    config.check_batch(ranks.count())
    config = prepared(config, run)
    data, task, chief = data_of(config), task_of(config), ranks.rank() == 0
    signature = Signature.of(data.info)
    model = ranks.leading(lambda: build_model(config, signature))
    options = {key: getattr(config, key) for key in ("seed", "optimizer", "ema", "execution")}
    module = task.objective(config, model, **options)

    def publish(result: Result) -> None:
        write_report(run)
        if module.progress < 1 and result.step != config.trainer.max_steps:  # the command prints the last one
            console.print(terminal_table(result))

    scoring = config.evaluation.model_dump() | ({"every": 0} if isinstance(data, Prompts) else {})
    grid = GuidanceGrid(run.evaluations, data, partial(task.sweep, config), publish, **scoring)
    if scoring["every"]:  # now, so that missing features stop the job before it writes anything
        grid.grid = Grid(data, config.evaluation, layout.device, vote)
    watches = []
    if config.evaluation.every and hasattr(task, "watch"):
        watches.append(watch := task.watch(config, run, partial(write_report, run)))
        watch.features = grid.grid and grid.grid.features
        watch.load(data, layout.device)

    with ExitStack() as stack:
        resume = _claim(stack, run, config, signature, data.info.fingerprint)
        step, seconds = resume.get("step", 0), config.trainer.max_time
        timer = Deadline(timedelta(seconds=seconds) if seconds else None)
        header = {"config": config.plain(), "signature": signature.model_dump(mode="json")}
        saver = Checkpoints(run, config.checkpoint, timer, header, resume, config.evaluation.every)
        monitor = Monitor(run, config.trainer.enable_progress_bar)
        callbacks = [timer, saver, Preemption(), *watches, grid, monitor]
        mirror = stack.enter_context(mirrored(run, config.wandb, "train")) if chief else []
        trainer = make_trainer(config.trainer, layout, step, callbacks, [MetricsFile(run), *mirror])
        report = run.update_status if chief else lambda **values: None
        report(state="running", step=step, job=slurm.current_job(), seconds_left=None, error=None)
        try:
            trainer.fit(module, datamodule=data)
        except signals.Stopped as stop:
            report(state="stopped", step=trainer.global_step)
            if chief:
                log.info("Stopped by %s, and saved at step %d.", stop.signal.name, trainer.global_step)
                stack.close()  # W&B first: requeueing makes SLURM end its helper process
                if (
                    stop.signal == signal.SIGUSR1 and signals.received != signal.SIGTERM
                ):  # not cancelled since
                    slurm.requeue()
            raise
        except Exception as error:
            with suppress(OSError):  # a full disk must not hide the error that it caused
                report(state="failed", error=str(error))
            raise
        if chief and grid.result is None:
            write_report(run)
        report(state="finished", step=trainer.global_step, seconds_left=0)
    return grid.result


def _claim(
    stack: ExitStack, run: Run, config: Config, signature: Signature, fingerprint: str
) -> dict[str, Any]:
    """Lock the run on rank 0, and give every rank the checkpoint to go on from: empty for a new run."""
    checkpoint: dict[str, Any] = {}

    def claim() -> Any:
        run.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(run.locked("train"))
        path, found = take_over(run, config, signature, fingerprint)
        checkpoint.update(found)
        return path

    path = ranks.first(claim)
    return checkpoints.read(path) if path and not checkpoint else checkpoint
