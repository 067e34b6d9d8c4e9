"""From a method's name and options to the sweep that `sample` runs and `evaluate` scores."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scoresteer import ranks, steering
from scoresteer.adapters.adapted import adapted_in
from scoresteer.errors import UserError
from scoresteer.models.loading import Opened, as_denoiser, open_model, open_on_every_rank
from scoresteer.networks.identity import code_digest, model_digest
from scoresteer.networks.predictor import LogH, Predictor
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.steering import Steering, reward_parts
from scoresteer.steering.methods import steered_sweep
from scoresteer.steering.reward import Reward
from scoresteer.steering.sweep import Sweep


def open_reward(name: str, device: torch.device) -> Reward:
    """What `load_reward` reads, or the likelihood under a trained predictor."""
    if ":" in name or name == "jpeg" or not Path(name).expanduser().exists():
        return steering.load_reward(name).to(device)
    if name.endswith(".py"):
        raise UserError(f"Name the function too: {name}:function.")
    return steering.Likelihood(_guide(open_model(name, None, device).model, name, "predictor"))


def _guide(model: Any, name: str, task: str) -> Any:
    found = "dsm" if not isinstance(model, Predictor) else "classifier" if model.schedule else "predictor"
    found = "learned-h" if isinstance(model, LogH) else found
    if found != task:
        raise UserError(
            f"{name} was trained as `{found}`, and this method needs a `{task}`. Train that preset."
        )
    return model


def sweep_of(opened: Opened, how: Steering | None, settings: Sampling, device: torch.device) -> Sweep:
    """The model's own guidance, or else the method asked for. Every rank must call it."""
    sweep = opened.sweep(settings) if how is None else _steered(opened, how, settings, device)
    adapted = adapted_in(sweep.model)
    if adapted and adapted.origin:
        return replace(sweep, method=sweep.method | {"adapters": adapted.origin})
    return sweep


def _steered(opened: Opened, how: Steering, settings: Sampling, device: torch.device) -> Sweep:
    base, guide = as_denoiser(opened.model, "MODEL"), None
    if how.guide:
        task = {"autoguidance": "dsm", "universal": "predictor", "doob": "learned-h"}.get(
            how.method, how.method
        )
        guide = _guide(open_on_every_rank(how.guide, None, device).model, how.guide, task)
    else:
        guide = ranks.leading(lambda: open_reward(str(how.reward), device))
    sweep = steered_sweep(base, guide, how, settings)
    return replace(sweep, method=sweep.method | _identity(how, guide))


def _identity(how: Steering, guide: nn.Module) -> dict[str, str]:
    """The guide's name and a hash of its weights and files, so that no result outlives a change to them."""
    before, words, after = reward_parts(str(how.reward or how.guide))
    sha = hashlib.sha256(model_digest(guide).encode())
    if isinstance(guide, Reward):
        sha.update(code_digest(guide.function).encode())
    for path in (Path(word).expanduser() for word in words if how.reward):
        sha.update(path.read_bytes() if path.is_file() else b"")
    return {
        "by": before + ",".join(Path(word).name for word in words) + after,
        "digest": sha.hexdigest()[:16],
    }
