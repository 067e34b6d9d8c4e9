"""Settings of the modules that adapt a frozen model."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from scoresteer.errors import UserError
from scoresteer.settings.section import Name, Positive, Section


def _split(targets: object) -> object:
    return targets.split(",") if isinstance(targets, str) else targets


Targets = Annotated[tuple[Name, ...], BeforeValidator(_split), Field(min_length=1, max_length=10_000)]
Fade = Positive | Literal["auto"] | None
Control = Literal["auto", "shards", "edges", "lowres", "mask"]


class Method(Section):
    fade: Fade = "auto"
    """Above this noise level the strength falls as 1 / level. `auto` is 8 if the base predicts noise
    and is not Stable Diffusion, and otherwise none."""


class LoRA(Method):
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """Rank of each update."""
    alpha: Positive | None = None
    """The update is alpha / rank B A. By default alpha is the rank."""
    targets: Targets | None = None
    """Linear and convolution layers, by the ends of their names, with wildcards. Each backbone has
    a default."""
    condition_rate: Positive = 80.0
    """How many times faster than the matrices the embeddings of new conditions learn."""
    merged: bool = False
    """The base's weights hold the update already. `export --merge` sets this."""


class Residual(Method):
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    """Channels of each adapter's bottleneck."""
    targets: Targets | None = None
    """The blocks that get an adapter, by the ends of their names, with wildcards. By default, all but
    those of a U-Net's finest levels."""
    bare_levels: Annotated[int, Field(ge=0, le=100)] = 1
    """How many of a U-Net's finest levels get no adapter by default. A coarser one is always left."""
    gains: bool = False
    """The condition also scales each channel."""
    condition_rate: Positive = 10.0
    """How many times faster than the matrices the embeddings of the conditions learn."""


class ControlNet(Method):
    control: Control = "auto"
    """Where controls come from. `auto` is the shards' own if they have any, and otherwise `edges`."""
    factor: Annotated[int, Field(ge=2, le=64)] = 4
    """How many times coarser than the image a `lowres` control is."""


class IPAdapter(Method):
    encoder: str = "facebook/dinov2-small"
    """Hub id or folder of the frozen vision model."""
    size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Side of the encoder's input. By default its own; for DINOv2, at most three times the image's."""


def stacked(words: Iterable[str] | None) -> list[tuple[str, float]]:
    """Return (name, strength) for each NAME or NAME:STRENGTH of the option --adapter."""
    return [_name_and_strength(word) for word in words or ()]


def _name_and_strength(word: str) -> tuple[str, float]:
    name, _, number = word.rpartition(":")
    if not name:
        return word, 1.0
    try:
        return name, checked(float(number))
    except ValueError:
        raise UserError(
            f"--adapter {word}: write NAME, or NAME:STRENGTH with a finite number such as 0.5."
        ) from None


def checked(strength: float) -> float:
    """Return the strength of an adapter, if it is finite."""
    if not math.isfinite(strength):
        raise UserError(f"The strength {strength:g} is not finite. 0 is the base, and 1 is as trained.")
    return strength
