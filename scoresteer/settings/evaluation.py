"""Settings of sampling and of the guidance grid."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat

from scoresteer.errors import UserError
from scoresteer.settings.section import PeriodOrOff, Section


def _split(value: Any) -> Any:
    """`1,1.5,2` on a command line is a list, and one number is a list of one."""
    return (
        value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value
    )


def _pair(value: Any) -> Any:
    if isinstance(levels := _split(value), list | tuple) and len(levels) != 2:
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
_LISTED, _SORTED = BeforeValidator(_split), AfterValidator(lambda values: tuple(sorted(set(values))))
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
    """Samples per rank at a time. By default it follows the device and the sample's size."""


class Judging(Section):
    features: Literal["inception", "dinov2", "classifier"] = "inception"
    """`inception` gives FID and IS. `classifier` is trained on your labelled data and needs no download."""
    weights: str | None = None
    """Other weights: a local file for Inception, or a hub id or folder for DINOv2."""
    reference_size: Annotated[int, Field(ge=2, le=10**10)] | None = None
    """Compare with this many real images, chosen at random. By default, with all."""

    def changed(self, changes: dict[str, Any]) -> Self:
        """With these keys. Other features leave behind the weights, which are another network's."""
        other = changes.get("features", self.features) != self.features
        return self.given(self.model_dump() | ({"weights": None} if other else {}) | changes)


class Evaluation(Judging, Sampling):
    n: Annotated[int, Field(ge=2, le=10_000_000)] = 10_000
    """Samples per cell. The distance is biased upward at small n; papers use 50,000."""
    scales: Scales = (1.0, 1.25, 1.5, 2.0, 3.0)
    """The guidance scales to try: 0 is unconditional, 1 conditional."""
    strengths: Scales = (1.0,)
    """The adapter strengths to try at each scale: 0 is the base, 1 as trained."""
    step_counts: StepCounts = ()
    """Several numbers of solver steps to try, in place of `steps`."""
    intervals: Annotated[tuple[Levels, ...], Field(max_length=100)] = ()
    """Several guidance intervals to try, in place of `interval`, such as `[all, [0.3, 5]]`."""
    ema_lengths: Lengths = ()
    """The lengths of the kept weight averages to try, or `all`. By default, `ema.length`."""
    search: bool = False
    """Find the best cell by successive halving, so that only the winner gets all `n` samples."""
    every: PeriodOrOff = 10_000
    """Steps between grids during training, with one more at the end; 0 turns them all off."""


def no_such_average(length: float, kept: Iterable[float]) -> UserError:
    lengths = ", ".join(f"{each:g}" for each in sorted(kept))
    choice = (
        f"Choose from: {lengths}." if lengths else "Only a run's own weights have lengths to choose from."
    )
    return UserError(
        f"There is no weight average of length {length:g}. {choice} Training keeps `ema.others`."
    )
