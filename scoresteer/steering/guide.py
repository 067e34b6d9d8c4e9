"""What steers a model, and how it shares the condition with that model."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Denoiser, Guided, check_labels, class_indices
from scoresteer.errors import UserError
from scoresteer.watchdog import patient

Values = Tensor | ArrayLike  # one number for each sample
GUIDE_MEMORY = 2**27  # bytes per sample: about what the gradient of a ViT-B takes at 224 pixels


def on_host(value: Tensor) -> bool:
    return value.is_cpu


class Guide(nn.Module):
    """A function of samples that may aim at a target of each sample's own.

    A parameter named `label` or `vector` receives that field of the condition, and makes it the guide's
    `field`. One named `condition` receives the whole. `classes` names the labels.
    """

    def __init__(self, function: Callable[..., Values], classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.function = function
        self.classes = list(classes)
        self.name = getattr(function, "__name__", type(function).__name__)
        names = _parameters(function)
        self.keyword = next((name for name in ("label", "vector", "condition") if name in names), None)
        self.field = None if self.keyword == "condition" else self.keyword

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.name

    @patient()  # it may ask a server, or a person
    def call(self, condition: Condition, *arguments: Tensor) -> Values:
        """Call the function with the part of the condition that it takes."""
        if self.keyword is None:
            return self.function(*arguments)
        value = condition if self.keyword == "condition" else fields(condition)[self.keyword]
        return self.function(*arguments, **{self.keyword: value})

    def verify(self) -> None:
        """Refuse bad values that the function has returned since the last time. It may wait for a GPU."""

    def check(self, condition: Condition) -> None:
        """Refuse a condition without the guide's target."""
        if self.field and self.field not in fields(condition):
            raise UserError(f"{self.name} steers toward a {self.field}, and none was given. Give one.")
        if self.field == "label" and self.classes:
            check_labels(fields(condition)["label"], len(self.classes))


def _parameters(function: Callable[..., Values]) -> list[str]:
    target = function.forward if isinstance(function, nn.Module) else function
    return list(inspect.signature(target).parameters)


class Steered(Guided):
    """A base together with a guide. It leaves the estimate as it is, for subclasses or samplers to steer.

    The guide's field is kept from the base, which runs unconditionally. A base that is itself guided gets the
    field too: `CFG(model, 1)` is the conditional model, for a guide to sharpen.

    Attributes:
        through_base: Whether the guide is differentiated through the base and its decoder.
    """

    through_base = False

    def __init__(self, base: Denoiser, guide: Guide) -> None:
        super().__init__(base)
        self.gradients_finite: Tensor | None = None  # since the last check
        self.guide = guide.to(base.device)
        self.shared = base.is_guided and guide.field in base.conditions
        if guide.field and guide.field not in base.conditions:
            self.conditions = (*base.conditions, guide.field)
        if guide.field == "label" and guide.classes:
            if self.shared:
                check_classes(base, guide.classes, guide.name)
            self.classes = guide.classes

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        return self.base(x, t, self.for_base(condition))

    def for_base(self, condition: Condition) -> Condition:
        """Return the part of the condition that the base gets."""
        if self.shared or self.guide.field is None:
            return condition
        rest = {name: value for name, value in fields(condition).items() if name != self.guide.field}
        return rest or None

    def read(self, words: Sequence[str]) -> Condition:
        if self.guide.field == "label" and "text" not in self.base.conditions:
            return class_indices(words, self.classes)
        return self.base.read(words)

    @cached_property
    def footprint(self) -> int:
        """A guide sees decoded samples, which for a latent model are far larger."""
        with torch.no_grad():
            return self.decode(torch.zeros(1, *self.shape, device=self.device)).numel()

    @property
    def memory(self) -> int:
        if not self.base.memory:
            return 0
        network = 2 * self.activations.memory(self.through_base)  # the base may be under CFG
        decoder = self.decoder_activations.memory(self.through_base)
        return max(network, self.base.memory) + decoder + GUIDE_MEMORY

    def note_gradient(self, gradient: Tensor) -> None:
        """Refuse a gradient that is not finite: at once on the host, and else in `check_last_calls`."""
        finite = gradient.isfinite().all()
        self.gradients_finite = finite if self.gradients_finite is None else self.gradients_finite & finite
        if on_host(gradient):
            self.check_last_calls()

    def check_last_calls(self) -> None:
        finite = self.gradients_finite
        self.gradients_finite = None
        self.guide.verify()
        if finite is not None and not finite:
            raise UserError(
                f"The gradient of {self.guide.title} is NaN or infinite. "
                "Make it smooth, or steer less strongly."
            )

    def check(self, condition: Condition) -> None:
        self.guide.check(condition)
        self.base.check(self.for_base(condition))


def check_classes(base: Denoiser, classes: Sequence[str], name: str) -> None:
    """Refuse a guide or data whose classes are known and are not the base's."""
    if base.classes and classes and list(classes) != base.classes:
        raise UserError(
            f"{name} has another class set than the model: {_some(classes)} against {_some(base.classes)}. "
            "Train it on the model's own data."
        )


def check_partner(base: Denoiser, partner: object, name: str) -> None:
    """Refuse a network that reads x_t, if it states another schedule or shape than the base's."""
    for attribute in ("schedule", "shape"):
        ours = getattr(base, attribute)
        theirs = getattr(partner, attribute, ours)
        if theirs != ours:
            raise UserError(
                f"{name} has another {attribute} than the model: {theirs or 'none, for clean samples'} "
                f"against {ours}. Train it with base= set to this model."
            )


def _some(classes: Sequence[str]) -> str:
    more = ", ..." if len(classes) > 10 else ""
    return f"{len(classes)} ({', '.join(classes[:10])}{more})"
