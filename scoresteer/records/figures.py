"""The figures of one set of images, and what decides whether two sets' figures compare."""

import math
from statistics import NormalDist
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, computed_field

Z95 = NormalDist().inv_cdf(0.975)  # standard errors to either side of a 95% interval


class Kind(NamedTuple):
    """The direction of a built-in figure, and the values that it can take."""

    higher_is_better: bool
    lowest: float = -math.inf
    highest: float = math.inf


FIGURES = {
    "distance": Kind(False, 0.0),
    "kid": Kind(False),
    "precision": Kind(True, 0.0, 1.0),
    "recall": Kind(True, 0.0, 1.0),
    "score": Kind(True, 1.0),
    "agreement": Kind(True, 0.0, 1.0),
}
ADHERENCE = {"control error": Kind(False, 0.0, 1.0), "prompt similarity": Kind(True, -1.0, 1.0)}
SHARES = ("precision", "recall", "agreement")  # shown in percent


def built_in(figure: str) -> Kind | None:
    """Return the kind of a built-in figure, or None for a user's metric."""
    # With several adapters of one kind, their figures are numbered after an underscore.
    return FIGURES.get(figure) or ADHERENCE.get(figure.partition("_")[0])


def interval(figure: str, value: float, error: float) -> tuple[float, float]:
    """Return the 95% interval of a figure with this standard error, within the values that it can take."""
    low = value - Z95 * error
    high = value + Z95 * error
    kind = built_in(figure)
    if kind is None:
        return low, high
    return max(low, min(kind.lowest, value)), min(high, max(kind.highest, value))


def with_interval(figure: str, value: float, error: float | None, digits: int = 2) -> str:
    """Return `value ± margin`, or `value (low to high)` where the figure's range cuts the interval short."""
    unit = "%" if figure in SHARES else ""

    def shown(number: float) -> str:
        return f"{100 * number if unit else number:.{digits}f}"

    if error is None:
        return shown(value) + unit
    low, high = interval(figure, value, error)
    if (low, high) == (value - Z95 * error, value + Z95 * error):
        return f"{shown(value)} ± {shown(Z95 * error)}{unit}"
    return f"{shown(value)}{unit} ({shown(low)} to {shown(high)})"


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Basis(Record):
    """What was measured against what."""

    features: str
    features_digest: str
    reference: str
    reference_count: int  # 0 for published statistics that come with no images
    n: int

    @property
    def names(self) -> tuple[str, str]:
        """What the distance and the score are called. Only Inception's are FID and IS."""
        if self.features == "inception":
            return "FID", "IS"
        return f"{self.features} distance", f"{self.features} score"

    def title(self, figure: str) -> str:
        """Return the figure's heading in tables and plots."""
        distance, score = self.names
        kid = "KID" if self.features == "inception" else "kernel distance"
        titles = {"distance": distance, "score": score, "kid": kid, "agreement": "label agreement"}
        return titles.get(figure, figure)


class Scores(Record):
    """Each `_error` is one standard error over the draw of the samples. None is what does not apply."""

    distance: float
    distance_error: float
    distance_bias: float | None = None  # how far the distance lies above its limit at infinite n
    kid: float | None = None
    kid_error: float | None = None
    precision: float | None = None
    precision_error: float | None = None
    recall: float | None = None
    recall_error: float | None = None
    score: float | None = None
    score_error: float | None = None
    score_std: float | None = None  # over the ten splits, as papers give it
    agreement: float | None = None
    agreement_error: float | None = None
    adherence: dict[str, float] = {}  # to the control or the prompt image
    adherence_error: dict[str, float] = {}
    metrics: dict[str, float] = {}  # the user's own
    metrics_error: dict[str, float] = {}  # of those that give a value for each image

    @property
    def figures(self) -> dict[str, tuple[float, float | None]]:
        """Each figure that applies, with its standard error if it has one."""
        figures = {}
        for name in FIGURES:
            if getattr(self, name) is not None:
                figures[name] = (getattr(self, name), getattr(self, f"{name}_error"))
        for name, value in self.adherence.items():
            figures[name] = (value, self.adherence_error.get(name))
        for name, value in self.metrics.items():
            figures[name] = (value, self.metrics_error.get(name))
        return figures

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ci95(self) -> dict[str, tuple[float, float]]:
        figures = self.figures.items()
        return {name: interval(name, value, error) for name, (value, error) in figures if error is not None}


class Scored(Scores):
    """What `score` reports."""

    images: str
    shape: tuple[int, int, int]  # at which both sets were read
    published: bool  # whether the distance is to published statistics
    protocol: Basis

    def __repr__(self) -> str:
        distance = with_interval("distance", self.distance, self.distance_error)
        return f"<Scored: {self.protocol.n:,} images, {self.protocol.title('distance')} {distance}>"

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        from scoresteer.records.display.html import scored_html  # jinja would slow `status` down

        return scored_html(self)
