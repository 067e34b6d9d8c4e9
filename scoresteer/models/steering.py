"""From a method's name and options to the sweep that `sample` runs and `evaluate` scores."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scoresteer import ranks, steering
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.errors import UserError
from scoresteer.models.loading import Opened, open_model, open_on_every_rank
from scoresteer.networks.identity import code_digest, model_digest
from scoresteer.networks.predictor import LogH, Predictor
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.steering import METHODS, Steering, reward_parts
from scoresteer.steering.guide import Steered
from scoresteer.steering.reward import Aimed, Reward, as_event, as_reward
from scoresteer.steering.sweep import Sweep, guided_by

TILT = "p(x) exp(scale r(x)): the scale is 1 / temperature, and 0 is the base"
CONVENTIONS = {
    "autoguidance": "guide + scale (model - guide): 1 is the model",
    "classifier": "s + scale grad log c(y | x_t): 0 is unconditional, 1 is conditional",
    "universal": "s - scale grad loss: 0 is the base",
    "reward-gradient": "s + scale grad r: 0 is the base",
    "best-of-n": "the best of N samples: the scale is N, and 1 is the base",
    "learned-h": "s + scale grad log h: 0 is the base, 1 is the tilt that h was trained for",
}
HOTTEST = 1e30  # the temperature at scale 0: rewards vanish, and events still hold


def as_denoiser(model: Any, name: str) -> Denoiser:
    if not isinstance(model, Denoiser):
        raise UserError(f"{name} is a guide, not a diffusion model. Give the model that it steers.")
    return model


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


def steered_sweep(base: Denoiser, guide: Any, how: Steering, settings: Sampling) -> Sweep:
    """`guide` is the reward or the network that the method needs."""
    if how.cfg is not None:
        if not base.conditions:
            raise UserError("The option cfg needs a conditional model.")
        base = steering.CFG(base, how.cfg)
    if isinstance(guide, Predictor) and guide.schedule is None:
        guide = steering.Likelihood(guide)
    if how.label is not None:
        if guide.field != "label":
            raise UserError(f"The reward {guide.name} takes no label, so leave out the option label.")
        guide = as_reward(Aimed(guide, int(class_indices([how.label], guide.classes or base.classes))))
    guide = as_event(guide) if how.event else guide

    results: list[steering.Result] = []
    if "interval" in METHODS[how.method].options:
        model, generate = _by_guidance(base, guide, how, settings)
    else:
        model = steering.Doob(base, guide) if isinstance(guide, LogH) else Steered(base, guide)
        generate = partial(_by_weights, base, guide, how, settings, results)
    name = "learned-h" if isinstance(guide, LogH) else how.method
    options = how.pick("label", "cfg", *METHODS[how.method].options) | {"interval": settings.interval}
    sweep = Sweep(
        model,
        generate,
        model.conditions,
        model.classes,
        {"name": name} | options,
        CONVENTIONS.get(name, TILT),
    )
    return replace(sweep, usual=METHODS[how.method].scales[1], results=results, reusable=True)


def _by_guidance(base: Denoiser, guide: Any, how: Steering, settings: Sampling) -> tuple[Denoiser, Any]:
    kinds: dict[str, Callable[..., Denoiser]] = {
        "autoguidance": steering.Autoguidance,
        "classifier": steering.ClassifierGuidance,
        "universal": steering.UniversalGuidance,
        "reward-gradient": steering.RewardGuidance,
    }
    options = how.pick(*set(METHODS[how.method].options) - {"repeats"})
    guided = partial(kinds[how.method], base, guide, interval=settings.interval, **options)
    solver = partial(steering.Recurrent, repeats=how.repeats) if how.repeats > 1 else None
    return guided(1.0), guided_by(guided, settings, solver)


def _by_weights(
    base: Denoiser,
    guide: Any,
    how: Steering,
    settings: Sampling,
    results: list[steering.Result],
    scale: float,
    index: Tensor,
    condition: Condition,
) -> Tensor:
    shared: dict[str, Any] = {"n": index, "condition": condition} | settings.model_dump(
        include={"seed", "steps", "batch_size"}
    )
    shared |= {} if METHODS[how.method].sampler else {"sampler": settings.sampler}
    if isinstance(guide, LogH):
        result = steering.doob(base, guide, scale=scale, starts=how.starts, **shared)
    elif how.method == "best-of-n":
        if scale < 1 or scale % 1:
            raise UserError(f"The scale of best-of-n is N, a whole number from 1; got {scale:g}.")
        result = steering.best_of_n(base, guide, int(scale), **shared)
    else:
        method = getattr(steering, "doob_monte_carlo" if how.method == "doob" else how.method)
        options = how.pick(*set(METHODS[how.method].options) - {"event"})
        result = method(base, guide, 1 / scale if scale else HOTTEST, **shared, **options)
    results.append(replace(result, samples=torch.empty(len(index), 0)))
    return result.samples
