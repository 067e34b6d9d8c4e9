"""Settings of sampling and of the guidance grid."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat

from scoresteer.errors import UserError
from scoresteer.settings.section import PeriodOrOff, Section


def _split(value: object) -> object:
    """Read `1,1.5,2` of a command line as a list, and one number as a list of one."""
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, int | float):
        return [value]
    return value


def _pair(value: object) -> object:
    levels = _split(value)
    if isinstance(levels, list | tuple) and len(levels) != 2:
        raise ValueError(f"an interval is `all`, or two noise levels such as [0.3, 5]; got {value!r}.")
    return levels


def _rising(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] >= interval[1]:
        raise ValueError(f"give the lower noise level first, then a higher one; got {list(interval)}.")
    return interval


Seed = Annotated[int, Field(ge=0, lt=2**63)]
Interval = Annotated[
    tuple[NonNegativeFloat, NonNegativeFloat], BeforeValidator(_pair), AfterValidator(_rising)
]
Levels = Annotated[Interval | None, BeforeValidator(lambda value: None if value == "all" else value)]
Steps = Annotated[int, Field(ge=1, le=10_000)]
Length = Annotated[float, Field(gt=0, le=0.28)]
_LISTED = BeforeValidator(_split)
_SORTED = AfterValidator(lambda values: tuple(sorted(set(values))))
Scale = Annotated[float, Field(ge=0, le=1_000_000)]
Scales = Annotated[tuple[Scale, ...], _LISTED, Field(min_length=1, max_length=100), _SORTED]
StepCounts = Annotated[tuple[Steps, ...], _LISTED, Field(max_length=100), _SORTED]
Lengths = Annotated[tuple[Length, ...], _LISTED, Field(max_length=100), _SORTED] | Literal["all"]


class Sampling(Section):
    n: Annotated[int, Field(ge=1, le=10_000_000)] = 64
    """Samples to draw."""
    steps: Steps = 20
    """Solver steps."""
    sampler: Literal["multistep", "euler", "ddim", "heun", "sde"] = "multistep"
    """The solver. `euler` and `ddim` are the same; `heun` calls the network twice per step."""
    interval: Levels = None
    """The lowest and highest noise level, sigma / alpha, at which guidance applies; or `all`."""
    seed: Seed = 0
    """Sample i depends on the seed and on i alone."""
    batch_size: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """Samples per rank at a time. By default it follows the model's size and the GPU's free memory."""


def reference_limit(reference_size: int | None) -> int:
    """Return the most real images that a reference has under this setting."""
    return reference_size or 2_000_000  # ImageNet's FID is against all its 1.28 million


class Judging(Section):
    features: Literal["inception", "dinov2", "classifier"] = "inception"
    """`inception` gives FID and IS. `classifier` is trained on your labelled data and needs no download."""
    weights: str | None = None
    """Other weights: a local file for Inception, or a hub id or folder for DINOv2."""
    reference_size: Annotated[int, Field(ge=2, le=10**10)] | None = None
    """Compare with this many real images, chosen at random. By default, with all, up to 2 million."""

    def changed(self, changes: Mapping[str, object]) -> Self:
        """Return the section with these keys changed. Other features do not inherit the weights."""
        values = self.model_dump()
        if changes.get("features", self.features) != self.features:
            values["weights"] = None
        return self.given({**values, **changes})


class Evaluation(Judging, Sampling):
    n: Annotated[int, Field(ge=2, le=10_000_000)] = 10_000
    """Samples per cell. The distance is biased upward at small n; papers use 50,000."""
    scales: Scales = (1.0, 1.25, 1.5, 2.0, 3.0)
    """The guidance scales to try: 0 is unconditional, 1 conditional."""
    internal_scales: Scales = (1.0,)
    """The scales of internal guidance to try at each scale, if the network has a weak head; 1 is none."""
    strengths: Scales = (1.0,)
    """The adapter strengths to try at each scale: 0 is the base, 1 as trained."""
    step_counts: StepCounts = ()
    """Several numbers of solver steps to try, in place of `steps`."""
    intervals: Annotated[tuple[Levels, ...], Field(max_length=100)] = ()
    """Several guidance intervals to try, in place of `interval`, such as `[all, [0.3, 5]]`."""
    ema_lengths: Lengths = ()
    """The lengths of the kept EMAs to try, or `all`. By default, `ema.length`."""
    search: bool = False
    """Find the best cell by successive halving, so that only the winner gets all `n` samples."""
    every: PeriodOrOff = 10_000
    """Steps between grids during training, with one more at the end; 0 turns them all off."""


def grid_changes(
    *, steps: object, interval: object, intervals: Sequence[object] | None, ema: object, **keys: object
) -> dict[str, object]:
    """Return the keys of `Evaluation` that the arguments of `evaluate` change, once it has accepted them.

    None changes nothing. One number of steps or one interval sets the plain key, and several set its axis.
    Either replaces the config's axis.
    """
    changes = {key: value for key, value in keys.items() if value is not None}
    if ema is not None:
        changes["ema_lengths"] = ema
    if steps is not None:
        counts = _split(steps)
        if isinstance(counts, Sequence) and len(counts) == 1:
            changes |= {"steps": counts[0], "step_counts": ()}
        else:
            changes["step_counts"] = counts
    if interval is not None and intervals:
        raise UserError("Give either interval or intervals, not both.")
    if interval is not None:
        intervals = [interval]
    if intervals and len(intervals) == 1:
        changes |= {"interval": intervals[0], "intervals": ()}
    elif intervals:
        changes["intervals"] = intervals
    Evaluation.given(changes)
    return changes


def checked_internal_scale(scale: float) -> float:
    if not 0 <= scale < math.inf:
        raise UserError(f"The internal scale {scale:g} should be at least 0. 1 is no internal guidance.")
    return float(scale)


def no_such_average(length: float, kept: Iterable[float]) -> UserError:
    """Return the error for an EMA length that is not among the `kept` ones."""
    lengths = ", ".join(f"{each:g}" for each in sorted(kept))
    choice = (
        f"Choose from: {lengths}." if lengths else "Only a run's own weights have lengths to choose from."
    )
    return UserError(f"There is no EMA of length {length:g}. {choice} Training keeps `ema.others`.")
