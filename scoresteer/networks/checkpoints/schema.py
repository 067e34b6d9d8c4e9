"""What a checkpoint holds."""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

from torch import Tensor

from scoresteer.records.schemas import CheckpointHeader

Tensors = Mapping[str, Tensor]
PARTS = ("weights", "ema", "objective", "optimizer")  # the keys that hold tensors, beside `averages`
AVERAGES = "averages/"  # and its length name the part that holds one of the other EMAs


class SavedEMAs(TypedDict, total=False):
    ema: Tensors  # of the length `ema.length`
    averages: Mapping[float, Tensors]  # the other EMAs, by length


class SavedDivergence(TypedDict, total=False):
    """The fields of `optim.divergence.Divergence`."""

    window: list[float]
    lowest_median: float
    lowest_level: float
    median: float
    high_since: int | None
    calm: bool
    last_calm: int
    good_checkpoint: int
    new_checkpoint: int | None
    skipping: bool


class CheckpointData(CheckpointHeader, SavedEMAs, total=False):
    """A checkpoint. Older formats lack some keys, and a new run resumes from an empty one."""

    step: int
    seconds: float  # of training so far
    weights: Tensors  # the model's trained state
    objective: Tensors  # the objective's own parameters and buffers
    optimizer: Tensors  # by "parameter:key"
    precision: dict[str, Any]  # the state of Lightning's loss scaler, if there is one
    divergence: SavedDivergence
    retention: dict[str, Any]


def split(checkpoint: CheckpointData) -> tuple[dict[str, Any], dict[str, Tensors]]:
    """Return the checkpoint's plain values, and its tensors by the folder in which they are stored."""
    values: dict[str, Any] = dict(checkpoint)
    parts = {name: values.pop(name) for name in PARTS if name in values}
    parts |= {f"{AVERAGES}{length}": tensors for length, tensors in values.pop("averages", {}).items()}
    return values, parts


def joined(values: Mapping[str, Any], parts: Mapping[str, Tensors]) -> CheckpointData:
    """Return the checkpoint that `split` took apart. A part with no tensors has no folder."""
    others = [name for name in parts if name.startswith(AVERAGES)]
    averages = {float(name.removeprefix(AVERAGES)): parts[name] for name in others}
    return cast(
        CheckpointData, {**values, **{name: parts.get(name, {}) for name in PARTS}, "averages": averages}
    )
