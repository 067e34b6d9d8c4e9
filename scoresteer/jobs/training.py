"""Assembling and running a training job."""

import logging
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Unpack

import torch

from scoresteer import ranks, signals
from scoresteer.callbacks.checkpoints import Checkpoints
from scoresteer.callbacks.first_save import FirstSave
from scoresteer.callbacks.grid import GuidanceGrid
from scoresteer.callbacks.monitor import MetricsFile, Monitor
from scoresteer.callbacks.preemption import Deadline, Preemption, vote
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
from scoresteer.models import pins
from scoresteer.models.assembly import assemble
from scoresteer.models.tasks.task import TrainingJob
from scoresteer.networks import checkpoints
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.records.schemas import CheckpointHeader, Status
from scoresteer.settings.config import Config
from scoresteer.settings.job import without_secrets
from scoresteer.settings.model import Signature

log = logging.getLogger(__name__)


def train(config: Config, run: Run, layout: Layout, job: str | None = None) -> Result | None:
    """Start or resume the run, and return its last grid. Every rank must call it."""
    check_keys(config.trainer)
    config.check_batch(ranks.count())
    assembly = assemble(config, run)
    task = assembly.task
    data = assembly.data
    signature = assembly.signature
    chief = ranks.rank() == 0
    reward = assembly.open_reward()
    with torch.random.fork_rng([]):  # the objective's own parameters start alike in every run of one seed
        torch.default_generator.manual_seed(config.seed)
        module = task.objective(assembly.model, reward)
    config = ranks.first(partial(pins.completed, task, signature))

    def publish(result: Result) -> None:
        write_report(run)
        if module.progress < 1 and result.step != config.trainer.max_steps:  # the command prints the last one
            console.print(terminal_table(result))

    images = data if isinstance(data, ShardDataModule) else None
    scoring = config.evaluation.model_dump()
    if not images:
        scoring["every"] = 0
    grid = GuidanceGrid(run.evaluations, images, task.sweep, publish, **scoring)
    if images and scoring["every"]:  # now, so that missing features stop the job before it writes anything
        grid.grid = Grid(images, config.evaluation, layout.device, vote)
    own_callbacks = task.callbacks(TrainingJob(run, data, grid, layout.device, partial(write_report, run)))
    with ExitStack() as stack:
        resume = _claim(stack, run, config, signature, data.info.fingerprint)
        for writer in (grid, *own_callbacks):
            if isinstance(out := getattr(writer, "out", None), Path):  # so that it follows a renamed run
                vars(writer)["out"] = run.lasting_path / out.name
        step = resume.get("step", 0)
        seconds = config.trainer.max_time
        timer = Deadline(timedelta(seconds=seconds) if seconds else None)
        header = _header(run, config, signature)
        saver = Checkpoints(run, config.checkpoint, timer, header, resume, config.evaluation.every)
        monitor = Monitor(run, config.trainer.enable_progress_bar)
        callbacks = [timer, saver, FirstSave(run, saver), Preemption(), *own_callbacks, grid, monitor]
        metrics = MetricsFile(run)
        mirror = stack.enter_context(mirrored(run, config.wandb, "train")) if chief else []
        trainer = make_trainer(config.trainer, layout, step, callbacks, [metrics, *mirror])
        _report(run, state="running", step=step, job=job, seconds_left=None, error=None)
        try:
            trainer.fit(module, datamodule=data)
            metrics.flush()
            if chief and grid.result is None:
                write_report(run)
        except signals.Stopped as stop:
            _report(run, state="stopped", step=trainer.global_step)
            if chief:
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
    return grid.result


def _claim(
    stack: ExitStack, run: Run, config: Config, signature: Signature, fingerprint: str
) -> checkpoints.CheckpointData:
    """Lock the run on rank 0, and give every rank the checkpoint to resume from: empty for a new run."""
    checkpoint: checkpoints.CheckpointData = {}

    def claim() -> int | None:
        run.path.mkdir(parents=True, exist_ok=True)
        run.hold()
        stack.enter_context(run.locked("train"))
        checkpoint.update(take_over(run, config, signature, fingerprint))
        pins.keep_reward(config, run)
        return checkpoint.get("step")

    step = ranks.first(claim)
    run.hold()
    return checkpoints.read(run.checkpoint(step)) if step and not checkpoint else checkpoint


def _header(run: Run, config: Config, signature: Signature) -> CheckpointHeader:
    """Return what each checkpoint says of its run: enough to build the model, and to make run.json again."""
    identity = ranks.first(run.describe)
    return {
        "config": without_secrets(config.plain()),
        "signature": signature.model_dump(mode="json"),
        "run": {"id": identity["id"], "data": identity["data"], "home": identity["home"]},
    }


def _report(run: Run, **status: Unpack[Status]) -> None:
    """Update status.json on rank 0, if there is room: it is not worth a job, or its requeueing."""
    if ranks.rank() == 0:
        with suppress(DiskFull):
            run.update_status(**status)
