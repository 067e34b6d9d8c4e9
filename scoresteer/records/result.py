"""The result of a guidance grid, with everything that decides what its figures mean."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field

CFG_CONVENTION = (
    "u + scale (c - u): 0 is unconditional, 1 is conditional, and Ho and Salimans's w is scale - 1"
)


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Protocol(Record):
    """Figures can be ranked together only if their protocols are equal."""

    features: str
    features_digest: str
    reference: str
    reference_count: int
    n: int
    steps: int
    sampler: str
    seed: int
    method: dict[str, Any]

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()[:8]

    @property
    def names(self) -> tuple[str, str]:
        """What the distance and the score are called. Only Inception's are FID and IS."""
        if self.features == "inception":
            return "FID", "IS"
        return f"{self.features} distance", f"{self.features} score"


class Scores(Record):
    """The Frechet distance with its standard error, the Inception-style score, and the label agreement."""

    distance: float
    distance_error: float
    score: float | None
    score_std: float | None
    agreement: float | None


class Cell(Scores):
    scale: float
    strength: float = 1.0  # of the adapters
    adherence: dict[str, float] = {}  # to the control or the prompt image
    seconds: float

    @property
    def name(self) -> str:
        return f"{self.scale:g}" + (f" at strength {self.strength:g}" if self.strength != 1 else "")


class Result(Record):
    format_version: int = 1
    step: int
    weights: str
    convention: str
    protocol: Protocol
    scales: list[float]
    strengths: list[float] = [1.0]
    cells: list[Cell] = []
    complete: bool = False  # once a grid has been finished; it stays so while more scales are added
    real_agreement: float | None = None
    rows: list[str] = []  # the class of each row of the sample sheets
    updated: float = Field(default_factory=time.time)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}-{self.protocol.key}"

    @property
    def missing(self) -> list[float]:
        return [scale for scale in self.scales if self.missing_strengths(scale)]

    def missing_strengths(self, scale: float) -> list[float]:
        done = {cell.strength for cell in self.cells if cell.scale == scale}
        return [strength for strength in self.strengths if strength not in done]

    @property
    def best(self) -> Cell:
        """The nearest to the data, of those with their adapters on: strength 0 is there for comparison."""
        return min(self.cells, key=lambda cell: (cell.strength == 0, cell.distance))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_scale(self) -> float | None:
        return self.best.scale if self.cells else None

    def sheet(self, folder: Path, scale: float, strength: float = 1.0) -> Path:
        """The samples at one scale."""
        return folder / self.name / f"scale-{scale}{f'-strength-{strength}' if strength != 1 else ''}.png"
