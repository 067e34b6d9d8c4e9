"""Adapters at sampling time: stacking them on a model, and reading the pictures that they take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters import Adapted, Adapter, read_lora
from scoresteer.adapters.adapter import require_network
from scoresteer.datamodules.samples.images import read_image
from scoresteer.errors import UserError
from scoresteer.models import pins
from scoresteer.models.bases import is_ours, open_base, verify
from scoresteer.models.loading import Opened, open_on_every_rank, read_stored
from scoresteer.models.tasks import adaptation
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.weights import copy_into, digest, trained_state
from scoresteer.pixels import from_pixels
from scoresteer.records.ranking import on_own_data
from scoresteer.records.run import Run
from scoresteer.settings.adaptation import TASKS
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature

PICTURES = {"control": "--control", "control_map": "--control-map", "prompt_image": "--prompt-image"}


class _Saved(NamedTuple):
    """One of our models, not yet built."""

    config: Config
    signature: Signature
    weights: dict[str, Tensor]
    step: int
    run: Run | None


def _read(name: str, step: int | None = None) -> _Saved | None:
    """None for anyone else's model or LoRA."""
    stored, run = read_stored(name, step) if is_ours(name) else (None, None)
    if stored is None:
        return None
    config = Config(**(run.describe() if run else stored)["config"])
    return _Saved(config, Signature(**stored["signature"]), stored["ema"], stored["step"], run)


def _adapter(name: str, saved: _Saved | None, base: Any, base_name: str | None) -> Adapter:
    if saved is None:
        return read_lora(base, name)
    if (task := saved.config.task) not in TASKS:
        raise UserError(f"--adapter {name} was trained as `{task}`. Give one of: {', '.join(TASKS)}.")
    verify(saved.config, base, f"For {name}, {base_name}")
    model = adaptation.build(saved.config, saved.signature, base)
    copy_into(trained_state(model), saved.weights)
    return model.stack[0]


def open_stack(
    name: str, step: int | None, device: torch.device, adapters: Sequence[tuple[str, float]] = ()
) -> Opened:
    """The model with these (name, strength) adapters on it too. Every rank must call it.

    It may be a base or an adapter. The settings, data and run are those of the first adapter, if it is ours.
    """
    if not adapters:
        return open_on_every_rank(name, step, device)
    own, *saved = ranks.first(lambda: [_read(name, step), *(_read(other) for other, _ in adapters)])
    if own and own.config.task in TASKS:
        saved, adapters, config = [own, *saved], [(name, 1.0), *adapters], own.config
    else:  # a base that has trained on is opened where the adapter left it
        pinned = saved[0].config.base_step if saved[0] and step is None else None
        config = Config(base=name, base_step=pinned or (own.step if own else None))
    if saved[0]:
        pins.hold_revisions(saved[0].config)
    opened = ranks.leading(lambda: open_base(config)[0])
    base, stack, origin = require_network(opened.model), [], []
    for (other, strength), stored in zip(adapters, saved, strict=True):
        stack.append(adapter := _adapter(other, stored, base, config.base))
        adapter.strength = strength
        origin.append(f"{digest({str(k): w for k, w in enumerate(adapter.weights())})}:{strength:g}")
    model = Adapted(base, *stack, classes=saved[0].signature.labels if saved[0] else ())
    model.origin = origin
    opened = replace(opened, model=model)
    if first := saved[0]:
        opened = Opened(
            model, first.config, first.step, first.run, on_own_data(first.run) if first.run else ()
        )
    prepare_for_sampling(model, str(opened.config.trainer.precision) if opened.config else "auto", device)
    return opened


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
