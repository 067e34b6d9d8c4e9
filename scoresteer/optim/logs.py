"""When training's figures are logged, and on which axis."""

from collections.abc import Mapping

from pytorch_lightning import Trainer


def logging_period(trainer: Trainer) -> int:
    """Return the steps between two readings of the figures."""
    # A barebones Trainer has none, and must still notice NaN.
    return trainer.log_every_n_steps or 50  # type: ignore[attr-defined]


def record(trainer: Trainer, metrics: Mapping[str, float], step: int) -> None:
    """Log on the axis of optimiser steps, which neither accumulation nor a resume disturbs."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step)
