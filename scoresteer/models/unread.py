"""The settings that a config would ignore, and why."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from scoresteer.settings.config import Config
from scoresteer.settings.finetuning import TASKS as TUNING
from scoresteer.settings.section import S
from scoresteer.settings.tasks import TASK_KEYS, TASK_SECTIONS

# `sample` reads the rest of the section.
GRID = (
    *("n", "scales", "strengths", "step_counts", "intervals", "ema_lengths", "search"),
    *("features", "weights", "reference_size"),
)
UNUSED_BY_FIT = ("limit_test_batches", "limit_predict_batches", "model_registry")


class Ignored(NamedTuple):
    parts: tuple[str, ...]  # sections, or single keys
    switch: str  # the key whose value makes it so
    reason: str


def within(key: str, parts: Iterable[str]) -> bool:
    """Return whether the dotted key is one of these keys, or lies in one of these sections."""
    return any(f"{key}.".startswith(f"{part}.") for part in parts)


def in_effect(config: Config) -> Config:
    """Return the config with the defaults in the keys that its task and network do not read."""
    for part in {part for found in by_choices(config) for part in found.parts}:
        config = _with_default(config, part)
    return config


def _with_default(section: S, key: str) -> S:
    name, _, rest = key.partition(".")
    default = type(section).model_fields[name].get_default(call_default_factory=True)
    value = _with_default(getattr(section, name), rest) if rest else default
    return section.model_copy(update={name: value})


def by_choices(config: Config) -> Iterator[Ignored]:
    """Yield what the choice of task, network and method leaves unread. A run stores the defaults there."""
    yield _by_task(config)
    model = config.model
    if model.network:
        parts: tuple[str, ...] = ("model.backbone", "model.transformer", "model.unet")
        yield Ignored(parts, "model.network", "model.network takes the backbone's place")
    else:
        other = "unet" if model.backbone == "transformer" else "transformer"
        yield Ignored((f"model.{other}",), "model.backbone", f"model.backbone is {model.backbone}")
        reason = "it is for a network of your own, and model.network is not set"
        yield Ignored(("model.arguments", "model.digest"), "model.network", reason)
    if config.task in TUNING:
        if config.finetuning.full:
            yield Ignored(("lora",), "finetuning.full", "finetuning.full=true trains no LoRA")
        yield Ignored(("lora.condition_rate",), "task", "fine-tuning learns no new conditions")
        if config.loss.condition_dropout:
            yield Ignored(("loss.condition_dropout",), "task", "fine-tuning drops no conditions")
    if config.finetuning.temperature is not None:
        parts = ("finetuning.relative", "finetuning.kl_budget")
        yield Ignored(parts, "finetuning.temperature", "finetuning.temperature takes its place")
    if config.ddpo.updates == 1:
        yield Ignored(("ddpo.clip",), "ddpo.updates", "with ddpo.updates=1 no likelihood has moved")
    if config.h.event:
        yield Ignored(("h.temperature",), "h.event", "an event has no temperature")
    if config.adapter.targets:
        yield Ignored(("adapter.bare_levels",), "adapter.targets", "adapter.targets names the blocks")
    if config.controlnet.control != "lowres":
        yield Ignored(("controlnet.factor",), "controlnet.control", "controlnet.control is not lowres")
    if config.loss.times.distribution == "uniform":
        parts = ("loss.times.mean", "loss.times.std")
        yield Ignored(parts, "loss.times.distribution", "loss.times.distribution is uniform")


def _by_task(config: Config) -> Ignored:
    reads = TASK_KEYS[config.task].reads
    keys = [f"{name}.{key}" for name in TASK_SECTIONS for key in type(getattr(config, name)).model_fields]
    unread = tuple(key for key in keys if not within(key, reads))
    return Ignored(unread, "task", f"the task {config.task!r} does not read it")


def by_circumstances(config: Config) -> Iterator[Ignored]:
    """Yield what the data or the Trainer leaves unread. A run stores these as they are.

    They depend on keys that training fills in, or that may change on a resume.
    """
    extra = config.trainer.model_extra or {}
    yield Ignored(tuple(f"trainer.{key}" for key in UNUSED_BY_FIT), "task", "training never uses it")
    if extra.get("gradient_clip_val") is not None:
        reason = "trainer.gradient_clip_val takes its place"
        yield Ignored(("optimizer.clip",), "trainer.gradient_clip_val", reason)
    if config.evaluation.features == "classifier":
        reason = "evaluation.features=classifier trains its own weights"
        yield Ignored(("evaluation.weights",), "evaluation.features", reason)
    if config.task in TUNING:
        parts = ("data.validation", "trainer.val_check_interval", "trainer.limit_val_batches")
        yield Ignored(parts, "task", "fine-tuning does not validate")
        yield Ignored(("data.flip",), "task", "fine-tuning trains on its own samples")
    yield from _by_data(config)


def _by_data(config: Config) -> Iterator[Ignored]:
    if (data := config.data) is None:
        return
    if data.is_arrays:
        grid = [*GRID, "every"] if config.evaluation.every else GRID
        parts = ("nightly", *(f"evaluation.{key}" for key in grid))
        yield Ignored(parts, "data.path", "evaluation scores images, and data.path names arrays")
        yield Ignored(("data.fields",), "data.path", "data.path names arrays")
    elif all(Path(path, "manifest.json").is_file() for path in (data.path, data.validation) if path):
        yield Ignored(("data.fields",), "data.path", "`pack` wrote these shards, and named their members")
    if not data.text_encoder:
        yield Ignored(("data.text_length",), "data.text_encoder", "data.text_encoder is not set")
    elif data.conditions is not None and "text" not in data.conditions:
        yield Ignored(("data.text_encoder", "data.text_length"), "data.conditions", "text is no condition")
    if data.autoencoder and data.channels == 1:
        yield Ignored(("data.channels",), "data.autoencoder", "an autoencoder takes three channels")
    if data.conditions == []:
        reason = "data.conditions is empty"
        yield Ignored(("lora.condition_rate",), "data.conditions", reason)
        if config.task == "dsm" and config.loss.condition_dropout:
            yield Ignored(("loss.condition_dropout",), "data.conditions", reason)
