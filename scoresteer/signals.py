"""Requests to stop. A handler only takes note; the ranks act on it together, between steps."""

import signal
from types import FrameType

STOPS = (signal.SIGUSR1, signal.SIGTERM)  # a time warning, and a cancellation
received = 0  # the highest signal so far: a cancellation (SIGTERM) outranks a time warning (SIGUSR1)


class Stopped(Exception):
    """Raised on every rank at the same point."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


def defer(*numbers: int) -> None:
    """From now on, only take note of these signals."""
    for number in numbers:
        signal.signal(number, _note)


def _note(number: int, frame: FrameType | None) -> None:
    global received
    received = max(received, number)
    if number == signal.SIGINT:  # a second Ctrl-C does not wait
        signal.signal(number, signal.default_int_handler)
