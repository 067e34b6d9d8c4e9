"""The one path from a config to objects. Each value of `task` is a module here."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import nn

from scoresteer import ranks
from scoresteer.models import pins
from scoresteer.records.run import Run
from scoresteer.settings.adaptation import TASKS
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.finetuning import TASKS as TUNING
from scoresteer.settings.finetuning import without_images
from scoresteer.settings.model import Signature
from scoresteer.steering.sweep import Sweep

if TYPE_CHECKING:  # sampling starts faster without Lightning
    from scoresteer.lightning_modules.objective import Objective


class Task(Protocol):
    def build(self, config: Config, signature: Signature) -> nn.Module:
        """The untrained model. What requires a gradient is trained, averaged and saved; the rest is not."""

    def objective(self, config: Config, model: Any, **options: Any) -> "Objective":
        """The LightningModule that trains it. `options` go to `Objective`."""

    def sweep(self, config: Config, model: Any, settings: Sampling) -> Sweep:
        """How the trained model generates, and what the scale varies."""


def task_of(config: Config) -> Task:
    shared = dict.fromkeys(TASKS, "adaptation") | dict.fromkeys(TUNING, "finetuning")
    name = shared.get(config.task, config.task.replace("-", "_"))
    return cast(Task, importlib.import_module(f"{__name__}.{name}"))


def prepared(config: Config, run: Run) -> Config:
    """The config, completed by the task's `prepare(config, run)` if it has one. Every rank must call it."""
    config = ranks.first(lambda: pins.starting(config, run))
    pins.hold_revisions(config)
    prepare = getattr(task_of(config), "prepare", None)
    return prepare(config, run) if prepare else config


def data_of(config: Config) -> Any:
    """The job's data module. Every rank must call it."""
    from scoresteer.models.data import open_data  # sampling starts faster without Lightning

    assert config.data is not None
    if config.task in TUNING and without_images(config.data.path):
        return ranks.leading(lambda: task_of(config).prompts(config))  # type: ignore[attr-defined]
    return open_data(config.data, config.seed)


def build_model(config: Config, signature: Signature) -> nn.Module:
    """The same initial weights on every rank, leaving the caller's random generator as it was."""
    pins.hold_revisions(config)
    pins.verify_encoders(config, signature)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        return task_of(config).build(config, signature)
