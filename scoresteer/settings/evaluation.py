"""Settings of sampling and of the guidance grid."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from scoresteer.settings.section import Section


def _split(value: Any) -> Any:
    """`1,1.5,2` on a command line is a list, and one number is a list of one."""
    return (
        value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value
    )


def _rising(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] >= interval[1]:
        raise ValueError(f"give the lower noise level first, then a higher one; got {list(interval)}.")
    return interval


Seed = Annotated[int, Field(ge=0, lt=2**63)]
Interval = Annotated[
    tuple[NonNegativeFloat, NonNegativeFloat], BeforeValidator(_split), AfterValidator(_rising)
]
Scales = Annotated[
    tuple[NonNegativeFloat, ...],
    BeforeValidator(_split),
    Field(min_length=1, max_length=100),
    AfterValidator(lambda scales: tuple(sorted(set(scales)))),
]


class Sampling(Section):
    n: Annotated[int, Field(ge=1, le=10_000_000)] = 64
    """Samples to draw."""
    steps: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Solver steps."""
    sampler: Literal["multistep", "euler", "ddim", "heun", "sde"] = "multistep"
    """The solver. `euler` and `ddim` are the same; `heun` calls the network twice per step."""
    interval: Interval | None = None
    """The lowest and highest noise level, sigma / alpha, at which guidance applies. By default, all."""
    seed: Seed = 0
    """Sample i depends on the seed and on i alone."""
    batch_size: PositiveInt | None = None
    """Samples per rank at a time. By default it follows the device and the sample's size."""


class Evaluation(Sampling):
    n: Annotated[int, Field(ge=2, le=10_000_000)] = 10_000
    """Samples per scale. The distance is biased upward at small n; papers use 50,000."""
    scales: Scales = (1.0, 1.25, 1.5, 2.0, 3.0)
    """The guidance scales to try: 0 is unconditional, 1 conditional."""
    strengths: Scales = (1.0,)
    """The adapter strengths to try at each scale: 0 is the base, 1 as trained."""
    features: Literal["inception", "dinov2", "classifier"] = "inception"
    """`inception` gives FID and IS. `classifier` is trained on your labelled data and needs no download."""
    weights: str | None = None
    """Other weights: a local file for Inception, or a hub id or folder for DINOv2."""
    reference_size: Annotated[int, Field(ge=2)] | None = None
    """Compare with this many real images, chosen at random. By default, with all."""
    every: NonNegativeInt = 10_000
    """Steps between grids during training, with one more at the end; 0 turns them all off."""
