"""The cells of a guidance grid, and the paired differences between them."""

import hashlib
import re
from statistics import NormalDist
from typing import NamedTuple

from pydantic import Field, computed_field

from scoresteer.records.figures import Record, Scores


class Point(NamedTuple):
    """A place on the grid. An axis that the grid does not have is None, and so is guidance at all levels."""

    scale: float
    strength: float = 1.0  # of the adapters
    steps: int | None = None
    interval: tuple[float, float] | None = None
    ema: float | None = None
    method: str | None = None  # its label
    internal_scale: float = 1.0

    @property
    def variant(self) -> str:
        """All but the scale and the method, in words."""
        words = []
        if self.internal_scale != 1:
            words.append(f"internal scale {self.internal_scale:g}")
        if self.strength != 1:
            words.append(f"strength {self.strength:g}")
        if self.steps:
            words.append(f"{self.steps} steps")
        if self.interval:
            words.append("interval {:g} to {:g}".format(*self.interval))
        if self.ema:
            words.append(f"EMA {self.ema:g}")
        return ", ".join(words)

    @property
    def curve(self) -> str:
        """All but the scale, in words."""
        return ", ".join(filter(None, [self.method, self.variant]))

    @property
    def name(self) -> str:
        name = f"{self.scale:g}"
        if self.method:
            name += f" with {self.method}"
        if self.variant:
            name += f" at {self.variant}"
        return name

    @property
    def stem(self) -> str:
        """The name of its files."""
        values = self._asdict()
        if self.interval:
            values["interval"] = "{}-{}".format(*self.interval)
        if self.method:  # a label may hold any character
            readable = re.sub(r"[^A-Za-z0-9]+", "_", self.method)[:40]
            values["method"] = f"{readable}-{hashlib.sha256(ascii(self.method).encode()).hexdigest()[:8]}"
        given = {axis: value for axis, value in values.items() if value != self._field_defaults.get(axis)}
        return "-".join(f"{axis}-{value}" for axis, value in given.items())


class Gap(Record):
    """One cell's figure minus another's, on the same noise, and its standard error if it has one."""

    difference: float
    error: float | None


class Cell(Scores):
    """The figures at one point of the grid."""

    scale: float
    internal_scale: float = 1.0
    strength: float = 1.0
    steps: int | None = None
    interval: tuple[float, float] | None = None
    ema: float | None = None
    method: str | None = None
    dropped_at: int | None = None  # its number of samples, if a search dropped it short of the protocol's n
    versus_best: dict[str, Gap] = Field(default={})
    seconds: float

    @property
    def point(self) -> Point:
        return Point._make(getattr(self, axis) for axis in Point._fields)

    @property
    def name(self) -> str:
        return self.point.name

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value:.4g}" for name, (value, _) in self.figures.items())
        return f"<Cell at scale {self.name!r}: {figures}>"


def tie_factor(cells: int) -> float:
    """Return how many standard errors behind the best of this many cells another must be, to be beaten.

    The best is the luckiest of them, so this allows for cells - 1 comparisons (Bonferroni): the truly best
    cell is declared beaten at most 5% of the time.
    """
    return NormalDist().inv_cdf(1 - 0.05 / max(2, cells - 1))


class Comparison(Record):
    """A cell of `method` minus a cell of `baseline`, on the same noise and labels."""

    method: str
    baseline: str
    scale: float
    baseline_scale: float
    variant: str = ""  # the cell's other axes, in words
    baseline_variant: str = ""
    n: int
    choices: int = 1  # how many pairs of cells this one was picked from, by the same samples
    figures: dict[str, Gap]

    def margin(self, figure: str) -> float | None:
        """Return half the width of the difference's 95% interval, which allows for the `choices`."""
        error = self.figures[figure].error
        if error is None:
            return None
        return error * NormalDist().inv_cdf(1 - 0.025 / self.choices)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ci95(self) -> dict[str, tuple[float, float]]:
        intervals = {}
        for name, gap in self.figures.items():
            margin = self.margin(name)
            if margin is not None:
                intervals[name] = (gap.difference - margin, gap.difference + margin)
        return intervals
