"""Adapters at sampling time: stacking them on a model, and reading the pictures that they take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters import Adapted, Adapter, read_lora
from scoresteer.adapters.adapter import require_network
from scoresteer.datamodules.samples.images import read_image
from scoresteer.errors import UserError
from scoresteer.models import pins
from scoresteer.models.bases import verify
from scoresteer.models.loading import Opened, build_model, open_base, open_on_every_rank
from scoresteer.models.stored import Stored, is_ours, read_stored
from scoresteer.models.tasks import TASKS, task_of
from scoresteer.models.tasks.task import Base, Task
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.weights import copy_into, digest, trained_state
from scoresteer.pixels import from_pixels
from scoresteer.settings.config import Config

PICTURES = {"control": "--control", "control_map": "--control-map", "prompt_image": "--prompt-image"}


def _read(name: str, step: int | None = None) -> Stored | None:
    """Return None for anyone else's model or LoRA."""
    return read_stored(name, step) if is_ours(name) else None


def _task(name: str, stored: Stored, base: Base, base_name: str | None) -> Task:
    config = stored.config
    if not task_of(config).is_adapter:
        choices = ", ".join(choice for choice, task in TASKS.items() if task.is_adapter)
        raise UserError(f"--adapter {name} was trained as `{config.task}`. Give one of: {choices}.")
    verify(config, base.model, f"For {name}, {base_name}")
    return task_of(config)(config, base)


def _adapter(task: Task, stored: Stored) -> Adapter:
    model = cast(Adapted, build_model(task, stored.signature))
    copy_into(trained_state(model), stored.weights)
    return model.stack[0]


def open_stack(
    name: str, step: int | None, device: torch.device, adapters: Sequence[tuple[str, float]] = ()
) -> Opened:
    """Open a model with these (name, strength) adapters on it too. Every rank must call it.

    The model may be a base or an adapter. The settings, data and run are those of the first adapter, if it
    is ours, and otherwise the base's.
    """
    if not adapters:
        return open_on_every_rank(name, step, device)
    own, *stored = ranks.first(lambda: [_read(name, step), *(_read(other) for other, _ in adapters)])
    if own and task_of(own.config).is_adapter:
        stored = [own, *stored]
        adapters = [(name, 1.0), *adapters]
        config = own.config
    else:  # a base that has trained on is opened where the adapter left it
        pinned = stored[0].config.base_step if stored[0] and step is None else None
        config = Config(base=name, base_step=pinned or (own.step if own else None))
    first = stored[0]
    if first:
        pins.hold_revisions(first.config)
    opened = ranks.leading(lambda: open_base(config))
    network = require_network(opened.model)
    base = opened.as_base(str(config.base))

    stack: list[Adapter] = []
    for (other, strength), saved in zip(adapters, stored, strict=True):
        task = _task(other, saved, base, config.base) if saved else None
        adapter = _adapter(task, saved) if task and saved else read_lora(network, other)
        adapter.strength = strength
        if task and not stack:
            opened = replace(opened, stored=saved, task=task)
        stack.append(adapter)
    model = Adapted(network, *stack, classes=first.signature.labels if first else ())
    model.origin = [_identity(adapter) for adapter in stack]
    prepare_for_sampling(model, str(opened.config.trainer.precision) if opened.config else "auto", device)
    return replace(opened, model=model, is_stack=True)


def _identity(adapter: Adapter) -> str:
    weights = {str(k): weight for k, weight in enumerate(adapter.weights())}
    return f"{digest(weights)}:{adapter.strength:g}"


def read_pictures(model: Adapted | None, asked: dict[str, list[str]]) -> dict[str, Tensor]:
    """The distinct values of each picture condition. Adapters of one kind take the files in turn."""
    pictures, found = model.pictures if model else {}, {}
    if asked["control"] and asked["control_map"]:
        raise UserError("Give either --control or --control-map, not both.")
    for key, option in PICTURES.items():
        takers = {field: a for field, a in pictures.items() if field.startswith(key.removesuffix("_map"))}
        if asked[key] and not takers:
            raise UserError(f"This model takes no {option}. Add an adapter that does, with --adapter.")
        for k, (field, adapter) in enumerate(takers.items() if asked[key] else ()):
            assert model is not None
            files = asked[key][k :: len(takers)] or asked[key]
            pixels = from_pixels(torch.stack([read_image(file, adapter.picture_shape) for file in files]))
            make = adapter.convert if key == "control_map" or adapter.from_data else adapter.derive
            found[field] = make(pixels.to(model.device)).cpu()
    return found
