"""From a method's name and options to its sweep."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scoresteer import steering
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.errors import UserError
from scoresteer.networks.predictor import LogH, Predictor
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.steering import METHODS, Steering
from scoresteer.steering.guide import Steered
from scoresteer.steering.reward import Aimed, as_event, as_reward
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


def guide_sweep(method: str, base: Denoiser, guide: nn.Module, settings: Sampling) -> Sweep:
    """Return the base, steered by a guide that was trained for this method, with the default options."""
    if (needed := METHODS[method].sampler) not in (None, settings.sampler):
        raise UserError(f"This guide always samples by {needed}, not by {settings.sampler}.")
    return steered_sweep(base, guide, Steering.model_validate({"method": method, "guide": "own"}), settings)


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
