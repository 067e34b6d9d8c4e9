"""Adapters at sampling time: stacking them on a model, and reading the pictures that they take."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters import Adapted, read_lora
from scoresteer.adapters.adapter import require_network
from scoresteer.datamodules.images import read_image
from scoresteer.errors import UserError
from scoresteer.launch.bases import open_base, verify
from scoresteer.launch.config import Config
from scoresteer.launch.loading import EXPORT_INDEX, Opened, open_on_every_rank, read_stored
from scoresteer.launch.tasks import adaptation
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.weights import copy_into, digest, trained_state
from scoresteer.records.run import Run
from scoresteer.settings.adaptation import TASKS
from scoresteer.settings.model import Signature

PICTURES = {"control": "--control", "control_map": "--control-map", "prompt_image": "--prompt-image"}


def _read(name: str, step: int | None = None) -> Opened | None:
    """One of our models, with its signature and weights in place of the model. None for anyone else's."""
    path = Path(name).expanduser()
    if not (Run(name).identity.exists() or (path / EXPORT_INDEX).exists() or path.suffix == ".ckpt"):
        return None
    stored, run = read_stored(name, step)
    assert stored is not None
    config, parts = (
        Config(**(run.describe() if run else stored)["config"]),
        (stored["signature"], stored["ema"]),
    )
    return Opened(parts, config, stored["step"], run, run.results() if run else [])


def _adapter(name: str, saved: Any, base: Any, base_name: str) -> Adapted:
    if saved is None:
        return Adapted(base, read_lora(base, name))
    if saved.config.task not in TASKS:
        raise UserError(
            f"--adapter {name} was trained as `{saved.config.task}`. Give one of: {', '.join(TASKS)}."
        )
    verify(saved.config, base, f"For {name}, {base_name}")
    model = adaptation.build(saved.config, Signature(**saved.model[0]), base)
    copy_into(trained_state(model), saved.model[1])
    return model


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
        pinned = step or (saved[0] and saved[0].config.base_step) or (own and own.step)
        config = Config(base=name, base_step=pinned)
    opened = ranks.leading(lambda: open_base(config)[0])
    base, origin = require_network(opened.model), []
    members = [_adapter(n, s, base, str(config.base)) for (n, _), s in zip(adapters, saved, strict=True)]
    for member, (_, strength) in zip(members, adapters, strict=True):
        member.stack[0].strength = strength
        weights = {str(k): weight for k, weight in enumerate(member.stack[0].weights())}
        origin.append(f"{digest(weights)}:{strength:g}")
    model = Adapted(base, *(member.stack[0] for member in members), classes=members[0].classes)
    model.origin, first = origin, saved[0] or replace(opened, results=())
    prepare_for_sampling(model, str(first.config.trainer.precision) if first.config else "auto", device)
    return replace(first, model=model)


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
            pixels = torch.stack([read_image(file, adapter.picture_shape) for file in files]) / 127.5 - 1
            make = adapter.convert if key == "control_map" or adapter.from_data else adapter.derive
            found[field] = make(pixels.to(model.device)).cpu()
    return found
