"""Everything that decides what a grid's figures mean."""

import hashlib
import json
from typing import Literal

from pydantic import Field, JsonValue

from scoresteer.records.figures import Basis, Record, built_in

Axes = dict[str, list[JsonValue]]


class MethodProtocol(Record):
    """The fields of `Protocol` in which the methods of one grid differ."""

    method: dict[str, JsonValue]
    sampler: str
    axes: Axes


class MetricProtocol(Record):
    """A metric of the user's own."""

    higher_is_better: bool | None
    digest: str | None  # of its file, if it was given as one


class Protocol(Basis):
    """Figures can be ranked together only if their protocols are equal."""

    steps: int
    sampler: str
    seed: int
    method: dict[str, JsonValue]  # in a grid of several methods, only what they share
    # The values tried on each axis that varies. Only a search lists its scales and strengths here.
    axes: Axes = Field(default={})
    search: bool = False
    classes: list[str] = Field(default=[])  # those of the reference, if the model knows only some
    # The shares in which classes were asked for: the reference's, or equal ones, as up to format 2.
    shares: Literal["reference", "equal"] = "equal"
    methods: dict[str, MethodProtocol] = Field(default={})  # by label, if there are several
    metrics: dict[str, MetricProtocol] = Field(default={})
    rank_by: str = "distance"

    @property
    def key(self) -> str:
        values = self.model_dump(exclude_defaults=True)
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def by_distance(self) -> bool:
        """Whether the distance ranks the cells. Only such results set a run's defaults."""
        return self.rank_by == "distance"

    def higher_is_better(self, figure: str) -> bool:
        kind = built_in(figure) or self.metrics[figure]
        return bool(kind.higher_is_better)

    @property
    def sign(self) -> int:
        """The factor that turns the ranking figure into one for which lower is better."""
        return -1 if self.higher_is_better(self.rank_by) else 1
