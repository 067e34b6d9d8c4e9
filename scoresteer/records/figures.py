"""The figures of one set of images, and what decides whether two sets' figures compare."""

import math
from statistics import NormalDist

from pydantic import BaseModel, ConfigDict, computed_field

Z95 = NormalDist().inv_cdf(0.975)  # standard errors to either side of a 95% interval
FIGURES = ("distance", "kid", "precision", "recall", "score", "agreement")
SHARES = ("precision", "recall", "agreement")
RANGES = dict.fromkeys(SHARES, (0.0, 1.0)) | {
    "distance": (0.0, math.inf),
    "score": (1.0, math.inf),
    "control error": (0.0, 1.0),
    "prompt similarity": (-1.0, 1.0),
}


def interval(figure: str, value: float, error: float) -> tuple[float, float]:
    """Return the 95% interval of a figure with this standard error, within the values that it can take."""
    lowest, highest = RANGES.get(figure.partition("_")[0], (-math.inf, math.inf))
    return max(value - Z95 * error, min(lowest, value)), min(value + Z95 * error, max(highest, value))


def with_interval(figure: str, value: float, error: float | None, digits: int = 2) -> str:
    """Return `value ± margin`, or `value (low to high)` where the figure's range cuts the interval short."""
    factor, unit = (100, "%") if figure in SHARES else (1, "")

    def shown(number: float) -> str:
        return f"{factor * number:.{digits}f}"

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
        kid = "KID" if self.features == "inception" else "kernel distance"
        titles = {"distance": self.names[0], "score": self.names[1], "agreement": "label agreement"}
        return (titles | {"kid": kid}).get(figure, figure)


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

    @property
    def figures(self) -> dict[str, tuple[float, float | None]]:
        """Each figure that applies, with its standard error. Format 1 has only the distance's."""
        own = {name: (getattr(self, name), getattr(self, f"{name}_error")) for name in FIGURES}
        own |= {name: (value, self.adherence_error.get(name)) for name, value in self.adherence.items()}
        return {name: figure for name, figure in own.items() if figure[0] is not None}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ci95(self) -> dict[str, tuple[float, float]]:
        return {name: interval(name, x, e) for name, (x, e) in self.figures.items() if e is not None}


class Scored(Scores):
    """What `score` reports."""

    images: str
    shape: tuple[int, int, int]  # at which both sets were read
    published: bool  # whether the distance is to published statistics
    protocol: Basis
