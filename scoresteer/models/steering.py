"""From the methods that a user names to the sweeps that `sample` runs and `evaluate` scores."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from scoresteer import ranks, trusted
from scoresteer.adapters.adapted import adapted_in
from scoresteer.errors import UserError, suggest
from scoresteer.models.guides import GuideSource, RewardSource, guide_identity, open_guide, open_reward
from scoresteer.models.loading import Opened, as_denoiser
from scoresteer.networks.named_code import load_named
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.section import Section
from scoresteer.settings.steering import DEFAULT_METHOD, METHODS
from scoresteer.steering.method import Method
from scoresteer.steering.methods import method_sweep, recorded, registered
from scoresteer.steering.rule import RESERVED, Rule, rule_method
from scoresteer.steering.sweep import Sweep

# A registered name, "file.py:Class", or a callable (base, scale) -> Denoiser.
MethodSource = str | os.PathLike[str] | Rule


class OpenedGuide(NamedTuple):
    """The guide or the reward that a method steers by."""

    module: nn.Module
    identity: Mapping[str, str]  # what results record of it
    reusable: bool  # False if it was given in Python, where it can change unseen


@dataclass(frozen=True)
class Steering:
    """One method, with its options and with the reward or the guide that it needs."""

    label: str
    """Its name in tables and plots, unique among the methods that were given together."""
    method: Method
    options: Section
    identity: Mapping[str, object]
    """What results record of its code, beside its name and options."""
    reusable: bool = True
    """Whether stored figures may be kept. Code that is given in Python can change unseen."""
    reward: RewardSource | None = None
    guide: GuideSource | None = None
    _opened: dict[torch.device, OpenedGuide] = field(default_factory=dict, init=False, compare=False)

    def opened_guide(self, device: torch.device) -> OpenedGuide | None:
        """Return its guide or reward, if any, which opens once for each device. Every rank must call it."""
        if self.guide is None and self.reward is None:
            return None
        if device not in self._opened:
            self._opened[device] = _open_needed(self, device)
        return self._opened[device]

    @property
    def is_own(self) -> bool:
        """Whether this is the model's own guidance, which its config's evaluation settings are about."""
        return self.method.build is None

    @property
    def scales(self) -> tuple[float, ...] | None:
        """The default grid, or None for that of the model's config."""
        return self.method.scales

    @property
    def sampler(self) -> str | None:
        """The only sampler that it works with, if there is one."""
        return self.method.sampler(self.options)

    @property
    def has_interval(self) -> bool:
        return self.method.has_interval

    def sampling_settings(self, given: Mapping[str, object]) -> dict[str, object]:
        """Return the `given` keys of `Sampling` with those that the method implies, or refuse a conflict."""
        if self.is_own:
            return dict(given)
        if self.sampler and given.get("sampler", self.sampler) != self.sampler:
            raise UserError(
                f"--method {self.label} always samples by {self.sampler}, so leave out --sampler."
            )
        if given.get("interval") not in (None, "all") and not self.has_interval:
            raise UserError(f"--method {self.label} has no interval, so leave out --interval.")
        implied: dict[str, object] = {"interval": None}  # a run's own interval is that of its own guidance
        if self.sampler:
            implied["sampler"] = self.sampler
        return {**implied, **given}

    def grid_settings(self, given: Mapping[str, object]) -> dict[str, object]:
        """Return the `given` keys of `Evaluation` with those that the method implies, its scales included."""
        implied: dict[str, object] = {} if self.is_own else {"intervals": ()}
        if self.scales:
            implied["scales"] = self.scales
        return implied | self.sampling_settings(given)


def steerings(
    methods: Sequence[MethodSource] | MethodSource | None = None,
    reward: RewardSource | None = None,
    guide: GuideSource | None = None,
    options: Mapping[str, object] | None = None,
) -> list[Steering]:
    """Return each method with the options, reward and guide that it takes. Every rank must call it.

    Args:
        methods: Each is a registered name, "file.py:Class", or a class or callable (base, scale) -> Denoiser.
            A file that is named here is trusted and run. With none, it is the model's own guidance.
        reward: A reward's name as `--reward` takes it, or a function of a batch of samples.
        guide: The run, checkpoint or export of a guide, or the network itself.
        options: Each goes to every method that has it. Values may be text, as on the command line.
    """
    options = options or {}
    if isinstance(methods, str | os.PathLike) or callable(methods):
        methods = [methods]
    sources = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in methods or ()]
    if not sources:
        if reward is not None or guide is not None or options:
            raise UserError(
                f"--reward, --guide and --option need a --method. Choose from: {', '.join(METHODS)}."
            )
        sources = [DEFAULT_METHOD]
    for k, source in enumerate(sources):
        if source in sources[:k]:
            raise UserError(f"--method {source} is given twice. Give each method once.")

    found = _with_unique_labels([_find(source) for source in sources])
    # A method that takes either prefers the guide, unless the guide was given for another method.
    guide_is_spare = not any(each.method.guide for each in found)
    prefers_guide = guide is not None and (guide_is_spare or reward is None)
    chosen = []
    for each in found:
        if prefers_guide and each.method.with_guide:
            each = replace(each, method=each.method.with_guide)
        chosen.append(each)
    _check_needs(chosen, reward, guide)
    _check_options(chosen, options)
    return [_completed(each, reward, guide, options) for each in chosen]


def _find(source: str | Rule) -> Steering:
    """Return the method alone, with no options yet."""
    if not isinstance(source, str):
        return _from_python(source)
    if trusted.is_code(source):
        return _from_file(source)
    if source.endswith(".py"):
        raise UserError(f"Name the class too: {source}:Class.")
    return Steering(source, registered(source), Section(), {"by": None})


def _from_file(code: str) -> Steering:
    rule, digest = load_named(code)
    path, name = trusted.parts(code)
    identity = {"by": f"{path.name}:{name}", "digest": digest}
    return Steering(name, rule_method(rule, name), Section(), identity)


def _from_python(rule: Rule) -> Steering:
    if isinstance(rule, nn.Module) or not callable(rule):
        raise UserError(
            "A method is a name, file.py:Class, or a class or function that takes (base, scale); "
            f"got a {type(rule).__name__} object."
        )
    method = rule_method(rule)
    bound = rule.keywords if isinstance(rule, partial) else {}
    values = {key: recorded(value) for key, value in bound.items()}
    label = method.name
    if values:
        label += f"({', '.join(f'{key}={value}' for key, value in values.items())})"
    declared = {key: value for key, value in values.items() if key not in RESERVED}
    return Steering(label, method, Section(), declared | {"by": label}, reusable=False)


def _with_unique_labels(found: list[Steering]) -> list[Steering]:
    """Number the methods that share a label. Results record it too, so that theirs stay apart."""
    seen: Counter[str] = Counter()
    unique = []
    for each in found:
        seen[each.label] += 1
        if seen[each.label] > 1:
            label = f"{each.label} {seen[each.label]}"
            each = replace(each, label=label, identity={**each.identity, "by": label})
        unique.append(each)
    return unique


def _named(chosen: list[Steering]) -> str:
    return " or ".join(f"--method {each.label}" for each in chosen)


def _check_needs(chosen: list[Steering], reward: RewardSource | None, guide: GuideSource | None) -> None:
    for each in chosen:
        if each.method.guide and guide is None:
            raise UserError(f"--method {each.label} needs --guide.")
        if each.method.needs_reward and reward is None:
            needed = "--guide or --reward" if each.method.with_guide else "--reward"
            raise UserError(f"--method {each.label} needs {needed}.")
    if guide is not None and not any(each.method.guide for each in chosen):
        raise UserError(f"--guide has no effect on {_named(chosen)}, so leave it out.")
    if reward is not None and not any(each.method.needs_reward for each in chosen):
        beside = " beside --guide" if guide is not None else ""
        raise UserError(f"--reward has no effect on {_named(chosen)}{beside}, so leave it out.")


def _check_options(chosen: list[Steering], options: Mapping[str, object]) -> None:
    names = list(dict.fromkeys(key for each in chosen for key in each.method.option_names))
    for key in options:
        if key not in names:
            remedy = suggest(key, names) if names else "Leave it out."
            raise UserError(f"The option {key} has no effect on {_named(chosen)}. {remedy}")


def _completed(
    steering: Steering, reward: RewardSource | None, guide: GuideSource | None, options: Mapping[str, object]
) -> Steering:
    method = steering.method
    values = {key: value for key, value in options.items() if key in method.option_names}
    for key in method.option_names:
        if method.options.model_fields[key].is_required() and key not in values:
            raise UserError(f"--method {steering.label} needs --option {key}=VALUE.")
    return replace(
        steering,
        options=method.options(**values),
        reward=reward if method.needs_reward else None,
        guide=guide if method.guide else None,
    )


def sweep_of(opened: Opened, how: Steering | None, settings: Sampling, device: torch.device) -> Sweep:
    """Return the model under this method, or for None under its own guidance. Every rank must call it."""
    sweep = opened.sweep(settings) if how is None or how.is_own else _steered(opened, how, settings, device)
    adapted = adapted_in(sweep.model)
    if adapted and adapted.origin:
        return replace(sweep, method=sweep.method | {"adapters": adapted.origin})
    return sweep


def _steered(opened: Opened, how: Steering, settings: Sampling, device: torch.device) -> Sweep:
    base = as_denoiser(opened.model, "MODEL")
    guide = how.opened_guide(device)
    sweep = method_sweep(how.method, base, guide.module if guide else None, how.options, settings)
    sweep = replace(sweep, method={**sweep.method, **how.identity}, reusable=sweep.reusable and how.reusable)
    if guide:
        sweep = replace(sweep, method={**sweep.method, **guide.identity}, reusable=guide.reusable)

    own = opened.sweep(settings)
    if how.scales is None:
        sweep = replace(sweep, usual=own.usual)
    if how.method.needs_null and own.only is not None:
        sweep = replace(sweep, only=own.only, usual=own.only)
    return sweep


def _open_needed(how: Steering, device: torch.device) -> OpenedGuide:
    """Open the method's guide if it has one, and else its reward."""
    if how.guide is not None and how.method.guide:
        module = open_guide(how.guide, how.method.guide, device)
    else:
        assert how.reward is not None
        module = ranks.leading(partial(open_reward, how.reward, device))
    source = how.reward if how.guide is None else how.guide
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    identity = ranks.first(lambda: guide_identity(name, module, is_reward=how.guide is None))
    return OpenedGuide(module, identity, reusable=name is not None)
