"""A figure on which all ranks agree at every step, without waiting for each other."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from scoresteer import ranks

SECONDS_PER_RANK = 0.001  # allowed for an exchange, which passes twice round a ring of the ranks
SLOW_STEP_SECONDS = 3.0  # beside such a step a wait costs nothing, and a late answer would cost much
MOST_STEPS_LATE = 32


class Tally:
    """The largest of the ranks' values, as it was a little earlier. A lone process gets its own at once.

    An exchange runs in the background and is read some steps later. It also carries the time of a step, so
    that all ranks choose the same delay for the next one.
    """

    def __init__(self) -> None:
        self._agreed = 0.0
        self._step_seconds = math.inf  # of the slowest rank; it is unknown at first
        self._read: Callable[[], Tensor] | None = None
        self._started = -math.inf
        self._steps = 0  # since then
        self._delay = 0

    def update(self, value: float) -> float:
        """Offer this rank's value, and return the latest that is agreed. Every rank calls it once a step."""
        if ranks.count() == 1:
            return value
        self._steps += 1
        if self._steps < self._delay:
            return self._agreed
        self._finish()
        self._start(value)
        if not self._delay:
            self._finish()
        return self._agreed

    def _start(self, value: float) -> None:
        now = time.monotonic()
        step_seconds = (now - self._started) / self._steps
        self._read = ranks.start_most(torch.tensor([value, step_seconds], dtype=torch.float64))
        self._started = now
        self._steps = 0
        self._delay = steps_of_delay(self._step_seconds, ranks.count())

    def _finish(self) -> None:
        if self._read:
            self._agreed, self._step_seconds = self._read().tolist()
        self._read = None


def steps_of_delay(step_seconds: float, world: int) -> int:
    """Return the steps after which an exchange among `world` ranks is read: 0 to wait for it."""
    if step_seconds >= SLOW_STEP_SECONDS:
        return 0
    allowed = SECONDS_PER_RANK * world
    return math.ceil(allowed / max(step_seconds, allowed / MOST_STEPS_LATE))
