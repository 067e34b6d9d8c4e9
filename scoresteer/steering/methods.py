"""Looking a method up in the registry, and putting it on a model."""

import importlib
import math

from torch import nn

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError, suggest
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.section import Section
from scoresteer.settings.steering import METHODS
from scoresteer.steering.method import Method
from scoresteer.steering.sweep import Sweep

PLAIN_VALUES = (bool, int, float, str, type(None))


def registered(name: str) -> Method:
    """Return the built-in method of this name."""
    if name not in METHODS:
        raise UserError(f"Unknown method {name!r}. {suggest(name, METHODS)} Or give file.py:Class.")
    return importlib.import_module(f"scoresteer.steering.{name.replace('-', '_')}").METHOD


def method_sweep(
    method: Method, base: Denoiser, guide: nn.Module | None, options: Section, settings: Sampling
) -> Sweep:
    """Return the base under this method. `guide` is the reward or the network that the method needs."""
    assert method.build is not None
    model, generate, results = method.build(base, guide, options, settings)
    values = {key: recorded(value) for key, value in options}
    usual = method.scales[:2][-1] if method.scales else 1.0
    return Sweep(
        model=model,
        generate=generate,
        conditions=model.conditions,
        classes=model.classes,
        method={"name": method.name, **values, "interval": settings.interval},
        convention=method.convention,
        usual=usual,
        results=results,
        reusable=all(_is_plain(value) for _, value in options),
        has_interval=method.has_interval,
        neutral_scale=method.neutral_scale,
    )


def guide_sweep(method: str, base: Denoiser, guide: nn.Module, settings: Sampling) -> Sweep:
    """Return the base, steered by a guide that was trained for this method, with the default options."""
    declared = registered(method)
    declared = declared.with_guide or declared
    options = declared.options()
    sampler = declared.sampler(options)
    if sampler not in (None, settings.sampler):
        raise UserError(f"This guide always samples by {sampler}, not by {settings.sampler}.")
    return method_sweep(declared, base, guide, options, settings)


def _is_plain(value: object) -> bool:
    """Return whether `recorded` tells this value from every other."""
    if isinstance(value, dict):
        return _is_plain(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN_VALUES)


def recorded(value: object) -> object:
    """Return an option's value in a form that JSON can hold. Other objects go by their name or type."""
    if isinstance(value, list | tuple):
        return [recorded(item) for item in value]
    if isinstance(value, dict):
        return {str(key): recorded(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, PLAIN_VALUES):
        return value
    return getattr(value, "__name__", type(value).__name__)
