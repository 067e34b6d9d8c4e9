"""A frozen denoiser with adapters on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Self

from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, Call, ImageAdapter, require_network, sharing
from scoresteer.adapters.lora import LoRA, lora_layers
from scoresteer.adapters.routing import Routing
from scoresteer.diffusion.activations import Activations
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Denoiser, Guided, NetworkDenoiser, check_labels, network_inputs
from scoresteer.networks.model import check_taken

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

BASE = -1  # its index among the readers of a condition


class Adapted(Guided):
    """D_{theta, phi}: the frozen `base` with any number of adapters, which were each made for that base.

    The base is frozen but not rewired, and its weights are shared. The classes are `classes`, then the
    adapters', then the base's, matched by name.

    Attributes:
        stack: The adapters, in order.
        strength: Multiplies every adapter's own strength. At 0 they are off.
        image_adapters: The adapters that read a conditioning image, by their field of the condition. If two
            read one kind, the second's field is `control_2` or `prompt_image_2`.
        origin: What identifies adapters that were stacked at sampling time, so that results tell them apart.
    """

    base: NetworkDenoiser
    is_guided = False  # it subclasses `Guided` only to wrap its base. Adapters apply no guidance

    def __init__(self, base: Denoiser, *adapters: Adapter, classes: Sequence[str] = ()) -> None:
        super().__init__(sharing(require_network(base).requires_grad_(False)))
        self.adapters = nn.ModuleDict({f"a{k}": adapter for k, adapter in enumerate(adapters)})
        self.stack = adapters
        self.strength = 1.0
        self.origin: list[str] = []
        self.routing = Routing(adapters, base, classes)
        self.conditions = self.routing.conditions
        self.classes = self.routing.classes
        image_readers = [adapter for adapter in adapters if isinstance(adapter, ImageAdapter)]
        self.image_adapters = dict(zip(self.routing.image_fields, image_readers, strict=True))
        self.loras = [adapter for adapter in adapters if isinstance(adapter, LoRA)]
        self._attach()
        self.lora_layers: list[LoraLayer] = lora_layers(self.base.network)
        self.to(base.device).eval()

    def _attach(self) -> None:
        # peft replaces layers, which must happen before other adapters hook them. It also resets these flags.
        trainable = {weight: weight.requires_grad for adapter in self.stack for weight in adapter.weights()}
        others = [adapter for adapter in self.stack if adapter not in self.loras]
        for adapter in (*self.loras, *others):
            adapter.attach(self.base.network)
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)

    def train(self, mode: bool = True) -> Self:
        """Keep the base's dropout and batch statistics off. DiT would drop labels anew in each block."""
        return super().train(False)

    @contextmanager
    def at(self, strength: float) -> Iterator[Self]:
        """Run the model at another strength inside the block. `with model.at(0):` gives the base."""
        before = self.strength
        self.strength = strength
        try:
            yield self
        finally:
            self.strength = before

    @cached_property
    def activations(self) -> Activations:
        self._enter([None] * len(self.stack))  # the hooks still hold the last call, of another batch size
        return self.base.activations

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        given = fields(condition)
        level = self.schedule.level(t)
        _, u = network_inputs(self.schedule, x, t)
        calls = []
        for k, adapter in enumerate(self.stack):
            gain = adapter.gain(level, self.strength)
            is_off = isinstance(gain, float) and gain == 0
            calls.append(None if is_off else adapter.prepare(u, self.routing.share(given, k), gain))
        self._enter(calls)
        clean = self.base(x, t, self.routing.share(given, BASE) or None)
        if clean.requires_grad:
            # Checkpointed blocks run again in the backward pass, perhaps after other calls.
            clean.register_hook(lambda gradient: self._enter(calls))
        return clean

    def _enter(self, calls: Sequence[Call | None]) -> None:
        """Tell each adapter's hooks which call they serve."""
        for adapter, call in zip(self.stack, calls, strict=True):
            adapter.enter(call)
        loras_idle = all(lora.is_idle for lora in self.loras)
        for layer in self.lora_layers:
            layer._disable_adapters = loras_idle  # peft's public switch would also freeze the factors

    def derive(
        self, pixels: Tensor, given: dict[str, Tensor], draw: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the image conditions that belong to real images.

        Args:
            pixels: The real images, (B, C, H, W) in [-1, 1].
            given: Conditioning images that came with them. The others are derived from the pixels.
            draw: (B, 4) uniform numbers, for conditions that are random in training.
        """
        derived = {}
        for field, adapter in self.image_adapters.items():
            own = given.get(adapter.conditions[0])
            derived[field] = adapter.derive(pixels, draw) if own is None else adapter.convert(own)
        return derived

    def adherence(self, samples: Tensor, condition: dict[str, Tensor], real: Tensor) -> dict[str, Tensor]:
        """Return (B,) figures of how well the samples' pixels follow each image condition."""
        figures: dict[str, Tensor] = {}
        for field, adapter in self.image_adapters.items():
            suffix = field.removeprefix(adapter.conditions[0])
            own = adapter.adherence(samples, condition[field].to(samples.device), real)
            figures |= {name + suffix: value for name, value in own.items()}
        return figures

    def read(self, words: Sequence[str]) -> Condition:
        return self.base.read(words) if "text" in self.conditions else self.read_labels(words)

    def read_labels(self, words: Sequence[str]) -> Tensor:
        """Return (n,) labels for class names or indices, even if the model also reads text."""
        return self.routing.read_labels(words)

    def check(self, condition: Condition) -> None:
        check_taken(condition, self.conditions)
        given = fields(condition)
        if "label" in given:
            check_labels(given["label"], len(self.classes))
        others = {name: value for name, value in given.items() if name != "label"}
        for k, adapter in enumerate(self.stack):
            adapter.check(self.routing.share(others, k))
        self.base.check(self.routing.share(others, BASE))


def adapted_in(model: nn.Module) -> Adapted | None:
    """Return the adapted model that this one is or guides, if there is one."""
    return next((module for module in model.modules() if isinstance(module, Adapted)), None)
