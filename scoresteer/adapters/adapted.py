"""A frozen denoiser with adapters on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, Call, ImageAdapter, sharing
from scoresteer.adapters.lora import LoRA
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Guided, check_labels, class_indices, network_inputs
from scoresteer.errors import UserError


class Adapted(Guided):
    """D_{theta, phi}: the frozen `base` with any number of adapters, which were each made for that base.

    The base is frozen but not rewired, and its weights are shared. `strength` multiplies every adapter's own;
    at 0 they are off. The classes are `classes`, then the adapters', then the base's, matched by name. If
    two adapters read a picture under one name, the second's field is `control_2` or `prompt_image_2`.
    """

    base: Any
    labels: Tensor
    is_guided = False  # adapters make another model, so a guide's field is kept from it as from any other

    def __init__(self, base: Any, *adapters: Adapter, classes: Sequence[str] = ()) -> None:
        super().__init__(sharing(base.requires_grad_(False)))
        self.adapters = nn.ModuleDict({f"a{k}": adapter for k, adapter in enumerate(adapters)})
        self.stack, self.strength = adapters, 1.0
        self.origin: list[str] = []  # of adapters stacked by hand, so that results tell stacks apart
        self.pictures: dict[str, ImageAdapter] = {}
        for adapter in adapters:
            if isinstance(adapter, ImageAdapter):
                [name] = adapter.conditions
                earlier = sum(field.startswith(name) for field in self.pictures)
                self.pictures[f"{name}_{earlier + 1}" if earlier else name] = adapter
        readers = (*adapters, base)
        self.conditions = tuple(dict.fromkeys([*(c for r in readers for c in r.conditions), *self.pictures]))
        known = [list(reader.classes) if "label" in reader.conditions else [] for reader in readers]
        self.classes = list(dict.fromkeys([*classes, *(name for names in known for name in names)]))
        self.listed = len({*classes, *(name for names in known[:-1] for name in names)})  # before the base's
        # For each reader, its own index of each class, and -1 for those that it lacks and for the null label.
        indices = [{name: k for k, name in enumerate(names)} for names in known]
        labels = [[own.get(name, -1) for name in self.classes] + [-1] for own in indices]
        self.register_buffer("labels", torch.tensor(labels), persistent=False)

        trainable = {p: p.requires_grad for adapter in adapters for p in adapter.weights()}
        # peft replaces layers, which must happen before other adapters hook them. It also resets these flags.
        for adapter in sorted(adapters, key=lambda adapter: not isinstance(adapter, LoRA)):
            adapter.attach(self.base.network)
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)
        self.low_rank: list[Any] = [layer for layer in self.base.modules() if hasattr(layer, "lora_A")]
        self.to(base.device).eval()

    def train(self, mode: bool = True) -> Self:
        """The base's dropout and batch statistics stay off. DiT would drop labels anew in each block."""
        return super().train(False)

    @contextmanager
    def at(self, strength: float) -> Iterator[Self]:
        """The model at another strength, for a while. `with model.at(0):` gives the base."""
        before, self.strength = self.strength, strength
        try:
            yield self
        finally:
            self.strength = before

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        given, level, calls = fields(condition), self.schedule.level(t), []
        u = network_inputs(self.schedule, x, t)[1]
        for k, adapter in enumerate(self.stack):
            gain = adapter.gain(level, self.strength)
            off = isinstance(gain, float) and gain == 0
            calls.append(Call() if off else adapter.prepare(u, self._share(given, k, adapter), gain))
        self._enter(calls)
        clean = self.base(x, t, self._share(given, -1, self.base) or None)
        if (
            clean.requires_grad
        ):  # checkpointed blocks run again in the backward pass, perhaps after other calls
            clean.register_hook(partial(self._enter, calls))
        return clean

    def _enter(self, calls: list[Call], gradient: Tensor | None = None) -> None:
        for adapter, call in zip(self.stack, calls, strict=True):
            adapter.call = call
        idle = not any(a.call or a.settings.merged for a in self.stack if isinstance(a, LoRA))
        for layer in self.low_rank:  # peft's public switch would also freeze the factors
            layer._disable_adapters = idle

    def _share(self, given: dict[str, Tensor], k: int, reader: Any) -> dict[str, Tensor]:
        """The fields that the k-th reader takes, under its own names and with its own labels."""
        own = [field for field, adapter in self.pictures.items() if adapter is reader] or reader.conditions
        share = {name: given[f] for name, f in zip(reader.conditions, own, strict=True) if f in given}
        return share | {"label": self.labels[k][share["label"]]} if "label" in share else share

    def derive(
        self, pixels: Tensor, given: dict[str, Tensor], draw: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The picture conditions that belong to real images: those `given` with them, or else derived."""
        derived = {}
        for field, adapter in self.pictures.items():
            own = given.get(adapter.conditions[0])
            derived[field] = adapter.derive(pixels, draw) if own is None else adapter.convert(own)
        return derived

    def adherence(self, samples: Tensor, condition: dict[str, Tensor], real: Tensor) -> dict[str, Tensor]:
        """(B,) figures of how well the samples' pixels follow each picture condition."""
        return {
            name + field.removeprefix(adapter.conditions[0]): value
            for field, adapter in self.pictures.items()
            for name, value in adapter.adherence(samples, condition[field].to(samples.device), real).items()
        }

    def read(self, words: Sequence[str]) -> Condition:
        return self.base.read(words) if "text" in self.conditions else self.read_labels(words)

    def read_labels(self, words: Sequence[str]) -> Tensor:
        """Labels for class names, or for indices unless the base's own numbering has moved."""
        labels, moved = (
            class_indices(words, self.classes),
            self.classes[: len(self.base.classes)] != self.base.classes,
        )
        for word, label in zip(words, labels.tolist(), strict=True):
            if moved and word not in self.classes and label >= self.listed:
                raise UserError(
                    f"The adapter's classes come first, so give the base's class {word} by its name."
                )
        return labels

    def check(self, condition: Condition) -> None:
        given = fields(condition)
        for name in given.keys() - set(self.conditions):
            takes = f"takes only {' and '.join(self.conditions)}" if self.conditions else "is unconditional"
            raise UserError(f"This model {takes}, so it cannot be given a {name}.")
        if "label" in given:
            check_labels(given["label"], len(self.classes))
        others = {name: value for name, value in given.items() if name != "label"}
        for k, reader in enumerate((*self.stack, self.base)):
            reader.check(self._share(others, k, reader))


def adapted_in(model: nn.Module) -> Adapted | None:
    """The adapted model that this one is or guides, if any."""
    return next((module for module in model.modules() if isinstance(module, Adapted)), None)
