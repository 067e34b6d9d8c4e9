"""Adapters at sampling time: stacking them on a model, and reading their conditioning images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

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


class _Layer(NamedTuple):
    """One adapter of a stack."""

    name: str
    strength: float
    stored: Stored | None  # None for a diffusers or peft LoRA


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
    own = ranks.first(lambda: _read(name, step))
    layers = ranks.first(lambda: [_Layer(other, strength, _read(other)) for other, strength in adapters])
    if own and task_of(own.config).is_adapter:
        layers.insert(0, _Layer(name, 1.0, own))
        config = own.config
    else:
        config = Config(base=name, base_step=_base_step(step, own, layers[0].stored))
    first = layers[0].stored
    if first:
        pins.hold_revisions(first.config)
    opened = ranks.leading(lambda: open_base(config))
    network = require_network(opened.model)
    base = opened.as_base(str(config.base))

    stack: list[Adapter] = []
    for layer in layers:
        adapter: Adapter
        if layer.stored is None:
            adapter = read_lora(network, layer.name)
        else:
            task = _task(layer.name, layer.stored, base, config.base)
            adapter = _adapter(task, layer.stored)
            if not stack:
                opened = replace(opened, stored=layer.stored, task=task)
        adapter.strength = layer.strength
        stack.append(adapter)
    model = Adapted(network, *stack, classes=first.signature.labels if first else ())
    is_as_trained = first is not None and [adapter.strength for adapter in stack] == [1]
    if not is_as_trained:  # which its own run's results speak for
        model.origin = [_identity(adapter) for adapter in stack]
    precision = str(opened.config.trainer.precision) if opened.config else "auto"
    prepare_for_sampling(model, precision, device)
    return replace(opened, model=model, is_stack=True)


def _base_step(step: int | None, base: Stored | None, first_adapter: Stored | None) -> int | None:
    """Return the base's checkpoint to open. By default it is the one that the first adapter trained on."""
    if step is None and first_adapter and first_adapter.config.base_step:
        return first_adapter.config.base_step
    return base.step if base else None


def _identity(adapter: Adapter) -> str:
    weights = {str(k): weight for k, weight in enumerate(adapter.weights())}
    return f"{digest(weights)}:{adapter.strength:g}"


def read_conditioning_images(
    model: Adapted | None, control: Sequence[str], control_map: Sequence[str], prompt_image: Sequence[str]
) -> dict[str, Tensor]:
    """Return the rows of each condition that is read from image files, by its field.

    A ControlNet derives its control from `control` as in training, and takes `control_map` as it is.
    """
    if control and control_map:
        raise UserError("Give either --control or --control-map, not both.")
    return (
        _read_for(model, "control", "--control", control)
        | _read_for(model, "control", "--control-map", control_map, as_given=True)
        | _read_for(model, "prompt_image", "--prompt-image", prompt_image)
    )


def _read_for(
    model: Adapted | None, kind: str, option: str, files: Sequence[str], as_given: bool = False
) -> dict[str, Tensor]:
    """Return the condition of each adapter whose field begins with `kind`. They take the files in turn."""
    if not files:
        return {}
    fields = [field for field in model.image_adapters if field.startswith(kind)] if model else []
    if model is None or not fields:
        raise UserError(f"This model takes no {option}. Add an adapter that does, with --adapter.")
    found = {}
    for k, field in enumerate(fields):
        adapter = model.image_adapters[field]
        own_files = files[k :: len(fields)] or files
        pixels = from_pixels(torch.stack([read_image(file, adapter.image_shape) for file in own_files]))
        make = adapter.convert if as_given or adapter.from_data else adapter.derive
        found[field] = make(pixels.to(model.device)).cpu()
    return found
