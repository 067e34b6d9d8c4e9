"""Long work, split over the ranks so that all of them can be stopped together."""

import math
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import track
from torch import Tensor

from scoresteer import ranks

console = Console(stderr=True)  # shared, so that bars stack; standard output is kept for results
Poll = Callable[[], None]  # called by every rank together between chunks; it raises to stop the work


def carry_on() -> None:
    """The poll that never stops anything."""


def in_step(n: int, chunk: int, poll: Poll, title: str) -> Iterator[Tensor]:
    """This rank's share of 0..n-1, in chunks. Every rank polls equally often, even one with no share."""
    mine = ranks.share(n)
    starts = range(0, math.ceil(n / ranks.count()), chunk)
    hidden = ranks.rank() > 0 or not console.is_terminal
    for start in track(starts, title, console=console, transient=True, disable=hidden):
        poll()
        if start < len(mine):
            yield mine[start : start + chunk]
