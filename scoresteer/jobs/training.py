"""Assembling and running a training job."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Protocol, Unpack, runtime_checkable

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from scoresteer import ranks, signals
from scoresteer.callbacks.checkpoints import Checkpoints
from scoresteer.callbacks.grid import GuidanceGrid
from scoresteer.callbacks.heartbeat import Heartbeat
from scoresteer.callbacks.monitor import MetricsFile, Monitor
from scoresteer.callbacks.preemption import Deadline, Preemption, vote
from scoresteer.callbacks.rollback import RolledBack
from scoresteer.callbacks.wandb import mirrored
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import DiskFull, UserError
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.progress import console
from scoresteer.evaluation.report.page import write_report
from scoresteer.evaluation.report.tables import terminal_table
from scoresteer.host import Layout
from scoresteer.jobs.failures import explain
from scoresteer.jobs.resume import take_over
from scoresteer.jobs.trainer import check_keys, make_trainer
from scoresteer.lightning_modules.objective import Objective
from scoresteer.models import pins
from scoresteer.models.assembly import Assembly, assemble
from scoresteer.models.tasks.task import TrainingJob
from scoresteer.networks import checkpoints
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.records.schemas import CheckpointHeader, Status
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature
from scoresteer.watchdog import watch

log = logging.getLogger(__name__)


@runtime_checkable
class WritesFiles(Protocol):
    out: Path  # a folder directly under the run's


def train(config: Config, run: Run, layout: Layout, job: str | None = None) -> Result | None:
    """Start or resume the run, and return its last grid. Every rank must call it.

    What a wrong setting could break is opened before the run's folder is touched. `job` is SLURM's id.
    """
    while True:
        with suppress(RolledBack):
            return _fit(config, run, layout, job)
        gc.collect()  # Lightning's cycles hold the last try's weights on the device


def _fit(config: Config, run: Run, layout: Layout, job: str | None) -> Result | None:
    check_keys(config.trainer)
    config.check_batch(ranks.count())
    assembly = assemble(config, run)
    module = assembly.objective()
    config = ranks.first(partial(pins.completed, assembly.task, assembly.signature))
    grid = _grid_callback(assembly, module, run, layout.device)
    training_job = TrainingJob(run, assembly.data, grid, layout.device, partial(write_report, run))
    scorers = [*assembly.task.callbacks(training_job), grid]

    with ExitStack() as stack:
        resume = _claim(stack, run, config, assembly.signature, assembly.data.info.fingerprint)
        step = resume.get("step", 0)
        _follow_renaming(run, scorers)
        seconds = config.trainer.max_time
        timer = Deadline(timedelta(seconds=seconds) if seconds else None)
        header = _header(run, config, assembly.signature)
        saver = Checkpoints(run, config.checkpoint, timer, header, resume, config.evaluation.every)
        monitor = Monitor(run, config.trainer.enable_progress_bar)
        heartbeat = Heartbeat(config.execution.hang_seconds)
        callbacks = [heartbeat, timer, saver, Preemption(), *scorers, monitor]
        metrics = MetricsFile(run)
        loggers: list[Logger] = [metrics]
        if ranks.rank() == 0:
            loggers += stack.enter_context(mirrored(run, config.wandb, "train"))
        trainer = make_trainer(config.trainer, layout, step, callbacks, loggers)

        _report_the_start(run, step, job)
        with _reporting_the_end(run, trainer, metrics):
            trainer.fit(module, datamodule=assembly.data)
            metrics.flush()
            if ranks.rank() == 0 and grid.result is None:
                write_report(run)
    return grid.result


def _grid_callback(assembly: Assembly, module: Objective, run: Run, device: torch.device) -> GuidanceGrid:
    """Return the guidance grid with its feature extractor loaded. Data without images has it turned off."""
    config = assembly.task.config

    def publish(result: Result) -> None:
        write_report(run)
        if module.progress < 1 and result.step != config.trainer.max_steps:  # the command prints the last one
            console.print(terminal_table(result))

    images = assembly.data if isinstance(assembly.data, ShardDataModule) else None
    settings = config.evaluation if images else config.evaluation.model_copy(update={"every": 0})
    callback = GuidanceGrid(run.evaluations, images, assembly.task.sweep, publish, **settings.model_dump())
    if images and settings.every:
        callback.grid = Grid(images, settings, device, vote)
    return callback


def _follow_renaming(run: Run, callbacks: list[Callback]) -> None:
    """Have the callbacks write to the held folder, whatever it comes to be called."""
    for callback in callbacks:
        if isinstance(callback, WritesFiles):
            callback.out = run.lasting_path / callback.out.name


def _report_the_start(run: Run, step: int, job: str | None) -> None:
    """Replace what the last job left in status.json, and have the watchdog report there."""
    _report(run, state="running", step=step, job=job, images_per_second=None, seconds_left=None, error=None)
    watch.report_to(run.lasting_path / run.status.name)


@contextmanager
def _reporting_the_end(run: Run, trainer: Trainer, metrics: MetricsFile) -> Iterator[None]:
    """Say in status.json how training ended."""
    try:
        yield
    except RolledBack:
        raise
    except signals.Stopped as stop:
        _report(run, state="stopped", step=trainer.global_step)
        if ranks.rank() == 0:
            log.info("Stopped by %s, and saved at step %d.", stop.signal.name, trainer.global_step)
            with suppress(DiskFull):
                metrics.flush()
        raise
    except Exception as error:
        if run.was_deleted():
            raise UserError(
                "The run's folder was deleted, or moved to another file system, during training. "
                "If it was moved, resume it there with --out."
            ) from error
        with suppress(OSError):  # it must not hide the first error
            _report(run, state="failed", step=trainer.global_step, error=explain(error) or str(error))
        raise
    _report(run, state="finished", step=trainer.global_step, seconds_left=0)


def _claim(
    stack: ExitStack, run: Run, config: Config, signature: Signature, fingerprint: str
) -> checkpoints.CheckpointData:
    """Lock the run on rank 0, and give every rank the checkpoint to resume from: empty for a new run."""

    def claim() -> int:
        run.path.mkdir(parents=True, exist_ok=True)
        run.hold()
        stack.enter_context(run.locked("train"))
        step = take_over(run, config, signature, fingerprint)
        pins.keep_reward(config, run)
        return step

    step = ranks.first(claim)
    run.hold()
    return checkpoints.read(run.lasting_checkpoint(step), needs=None) if step else {}


def _header(run: Run, config: Config, signature: Signature) -> CheckpointHeader:
    """Return what each checkpoint says of its run: enough to build the model, and to make run.json again."""
    identity = ranks.first(run.describe)
    return {
        "config": config.plain(),
        "signature": signature.model_dump(mode="json"),
        "run": {"id": identity["id"], "data": identity["data"], "home": identity["home"]},
    }


def _report(run: Run, **status: Unpack[Status]) -> None:
    """Update status.json on rank 0, if there is room: it is not worth a job, or its requeueing."""
    if ranks.rank() == 0:
        with suppress(DiskFull):
            run.update_status(**status)
