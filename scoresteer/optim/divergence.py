"""Telling a run that has diverged from one that is noisy or has a passing spike."""

import math
from dataclasses import asdict, dataclass, field
from typing import cast

import numpy as np

from scoresteer.networks.checkpoints.schema import SavedDivergence

# Samples in the two windows. Each also holds at least the whole of the last step.
SHORT = 8
LONG = 256
SIGMAS = 3.0  # of the interval around a window's median
CALM = 0.1  # the share of the tolerated rise that still counts as no rise
# Steps for which the loss may stay high. Between these limits, it is a tenth of the run so far.
LEAST_PATIENCE = 500
MOST_PATIENCE = 5000


def median_interval(values: np.ndarray) -> tuple[float, float, float]:
    """Return a lower bound, the median and an upper bound, from order statistics: any law will do."""
    ordered = np.sort(values)
    count = len(ordered)
    outside = max(0, math.floor((count - SIGMAS * math.sqrt(count)) / 2))
    return float(ordered[outside]), float(ordered[(count - 1) // 2]), float(ordered[-1 - outside])


@dataclass
class Divergence:
    """Compares the median of the latest per-sample losses with the lowest that the run has had.

    The loss is high once the median has doubled and has risen by the objective's tolerance. The median
    ignores single samples, and the lowest level never forgets, so a slow climb counts as a jump does.
    A checkpoint is good if the loss was near its lowest in the step that followed it.
    """

    window: list[float] = field(default_factory=list)
    lowest_median: float = math.inf  # of the long window's upper bounds
    lowest_level: float = math.inf  # the same, or the mean where that is higher: a median may be near 0
    median: float = math.nan  # of the short window
    high_since: int | None = None
    calm: bool = True
    last_calm: int = 0  # the step
    good_checkpoint: int = 0  # 0 for none
    new_checkpoint: int | None = None  # no loss has been measured with its weights yet
    skipping: bool = False  # whether the last step's update was skipped

    def observe(self, step: int, losses: np.ndarray, tolerance: float, skipped: bool = False) -> None:
        """Take in the (N,) losses of a step, which were measured before its update."""
        first_skip = skipped and not self.skipping
        self.skipping = skipped
        if first_skip:  # one such step is the batch's fault; weights that overflow would do so again
            return
        losses = np.where(np.isfinite(losses), losses, math.inf)
        long = np.concatenate([self.window, losses])[-max(LONG, len(losses)) :]
        self.window = long[-LONG:].tolist()
        if len(long) >= SHORT:
            self._judge(step, long[-max(SHORT, len(losses)) :], long, tolerance)
        if self.new_checkpoint is not None and self.calm:
            self.good_checkpoint = self.new_checkpoint
        self.new_checkpoint = None

    def _judge(self, step: int, short: np.ndarray, long: np.ndarray, tolerance: float) -> None:
        short_lower, self.median, _ = median_interval(short)
        long_lower, _, long_upper = median_interval(long)
        self.lowest_median = min(self.lowest_median, long_upper)
        self.lowest_level = min(self.lowest_level, max(long_upper, float(long.mean())))

        at_least = max(short_lower, long_lower)
        ceiling = self.lowest_level + max(abs(self.lowest_level), tolerance)
        calm_limit = self.lowest_median + CALM * max(abs(self.lowest_median), tolerance)
        self.calm = self.median <= ceiling and at_least <= calm_limit
        if self.calm:
            self.last_calm = step
        if min(self.median, at_least) > ceiling:
            self.high_since = self.high_since or step
        else:
            self.high_since = None

    def is_lasting(self, step: int, finished: bool) -> bool:
        """Return whether the loss has been high for too long to recover, or is high at the end."""
        if self.high_since is None:
            return False
        patience = min(max(LEAST_PATIENCE, self.high_since // 10), MOST_PATIENCE)
        return finished or step - self.high_since >= patience

    def state(self) -> SavedDivergence:
        """Return the fields as plain values, for a checkpoint."""
        return cast(SavedDivergence, asdict(self))
