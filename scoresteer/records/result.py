"""The result of a guidance grid, with everything that decides what its figures mean."""

import hashlib
import json
import math
import time
from itertools import product
from pathlib import Path
from statistics import NormalDist
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, computed_field

from scoresteer.errors import Damaged, UserError
from scoresteer.records.figures import Basis, Record, Scores

RESULT_VERSION = 3
CFG_CONVENTION = (
    "u + scale (c - u): 0 is unconditional, 1 is conditional, and Ho and Salimans's w is scale - 1"
)


class Point(NamedTuple):
    """A place on the grid. An axis that the grid does not have is None, and so is guidance at all levels."""

    scale: float
    strength: float = 1.0  # of the adapters
    steps: int | None = None
    interval: tuple[float, float] | None = None
    ema: float | None = None

    @property
    def variant(self) -> str:
        """All but the scale, in words."""
        words = [
            self.strength != 1 and f"strength {self.strength:g}",
            self.steps and f"{self.steps} steps",
            self.interval and "interval {:g} to {:g}".format(*self.interval),
            self.ema and f"EMA {self.ema:g}",
        ]
        return ", ".join(word for word in words if isinstance(word, str))

    @property
    def name(self) -> str:
        return f"{self.scale:g}" + (f" at {self.variant}" if self.variant else "")

    @property
    def stem(self) -> str:
        """The name of its files."""
        given = self._asdict() | {"interval": self.interval and "{}-{}".format(*self.interval)}
        return "-".join(f"{k}-{v}" for k, v in given.items() if v != self._field_defaults.get(k))


class Protocol(Basis):
    """Figures can be ranked together only if their protocols are equal."""

    steps: int
    sampler: str
    seed: int
    method: dict[str, Any]
    axes: dict[str, list[Any]] = Field(
        default={}
    )  # the steps, intervals and averages tried; in a search, every axis
    search: bool = False
    classes: list[str] = Field(default=[])  # those of the reference, if the model knows only some
    # The shares in which classes were asked for: the reference's, or equal ones, as up to format 2.
    shares: Literal["reference", "equal"] = "equal"

    @property
    def key(self) -> str:
        values = self.model_dump(exclude_defaults=True)
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


class Gap(Record):
    """A cell's figure minus the best cell's, on the same noise, and the standard error of that."""

    difference: float
    error: float


class Cell(Scores):
    scale: float
    strength: float = 1.0
    steps: int | None = None
    interval: tuple[float, float] | None = None
    ema: float | None = None
    dropped_at: int | None = None  # its number of samples, if a search dropped it short of the protocol's n
    versus_best: dict[str, Gap] = Field(default={})
    seconds: float

    @property
    def point(self) -> Point:
        return Point(self.scale, self.strength, self.steps, self.interval, self.ema)

    @property
    def name(self) -> str:
        return self.point.name


class Result(Record):
    format_version: int = RESULT_VERSION
    step: int
    weights: str  # a hash of the model
    model: str | None = None  # its name, unless the result lies in the run that trained it
    convention: str
    protocol: Protocol
    scales: list[float]
    strengths: list[float] = Field(default=[1.0])
    cells: list[Cell] = Field(default=[])
    complete: bool = False  # once a grid has been finished; it stays so while more scales are added
    real_agreement: float | None = None
    rows: list[str] = Field(default=[])  # the class of each row of the sample sheets
    updated: float = Field(default_factory=time.time)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= RESULT_VERSION:
                return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{path} is damaged. Evaluate that step again.") from None
        raise UserError(f"{path} has format version {stored['format_version']}. Upgrade scoresteer.")

    @property
    def name(self) -> str:
        """The stem of its file. Several models' results can share a folder."""
        name = f"step-{self.step:08d}-{self.protocol.key}"
        return f"{name}-{self.weights[:8]}" if self.model else name

    @property
    def points(self) -> list[Point]:
        """The grid, in the order that changes the model least often. CFG at scale 1 has no interval."""
        axes, cfg = self.protocol.axes, self.protocol.method["name"] == "cfg"
        outer: list[Any] = [axes.get(name, [None]) for name in ("ema", "steps", "interval")]
        outer += [self.strengths, self.scales]
        points = (
            Point(scale, strength, steps, tuple(levels) if levels and not (cfg and scale == 1) else None, ema)
            for ema, steps, levels, strength, scale in product(*outer)
        )
        return list(dict.fromkeys(points))

    @property
    def to_do(self) -> list[Point]:
        done = {cell.point for cell in self.cells}
        return [point for point in self.points if point not in done]

    @property
    def missing(self) -> list[float]:
        """The scales that lack a cell."""
        return sorted({point.scale for point in self.to_do})

    @property
    def best(self) -> Cell:
        return min(self.cells, key=standing)

    def gap(self, cell: Cell) -> tuple[float, float]:
        """How far the cell's distance lies above the best one's, and the margin of that.

        The best is the luckiest of k cells, so the margins allow for k - 1 comparisons: the truly best cell
        is declared beaten at most 5% of the time. Cells of format 1 cannot be paired, which widens them.
        """
        if not (gap := cell.versus_best.get("distance")):
            error = math.hypot(cell.distance_error, self.best.distance_error)
            gap = Gap(difference=cell.distance - self.best.distance, error=error)
        return gap.difference, gap.error * NormalDist().inv_cdf(1 - 0.05 / max(2, len(self.cells) - 1))

    @property
    def rivals(self) -> list[Cell]:
        """The other cells that could have won, nearest first."""
        best = self.best
        others = [cell for cell in self.cells if cell is not best and (cell.strength or not best.strength)]
        return sorted(others, key=self.gap)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_scale(self) -> float | None:
        return self.best.scale if self.cells else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_cell(self) -> dict[str, Any] | None:
        return self.best.point._asdict() if self.cells else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ties(self) -> list[str]:
        """The names of the cells that the best has not been shown to beat."""
        gaps = {cell.name: self.gap(cell) for cell in self.rivals} if self.cells else {}
        return [name for name, (difference, margin) in gaps.items() if difference <= margin]

    def sheet(self, folder: Path, point: Point) -> Path:
        """The samples of one cell."""
        return folder / self.name / f"{point.stem}.png"


def standing(cell: Cell) -> tuple[bool, float, float]:
    """Lower is better. Strength 0 is there for comparison, and distances compare only at equal n."""
    return cell.strength == 0, -(cell.dropped_at or math.inf), cell.distance
