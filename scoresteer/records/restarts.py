"""slurm/restarts.tsv, in which a job's script notes why each of its allocations ended."""

from collections.abc import Sequence
from typing import NamedTuple

from scoresteer.records import contents
from scoresteer.records.run import Run


class Event(NamedTuple):
    time: str
    job: str
    checkpoint: str  # the newest at that time
    event: str  # started, requeued, failed (and requeued), stopped, finished or gave-up
    cause: str

    def __str__(self) -> str:
        return f"at {self.time}. {self.cause}"


class Restarts(NamedTuple):
    requeues: Sequence[Event] = ()
    gave_up: Event | None = None

    def plain(self) -> dict[str, object]:
        return {
            "requeues": [event._asdict() for event in self.requeues],
            "gave_up": self.gave_up._asdict() if self.gave_up else None,
        }


def read_restarts(run: Run, job: str | None) -> Restarts:
    """Return the requeues of this job, and its giving up if that is the last thing that it did."""
    lines = contents.read(run.restarts).decode(errors="replace").split("\n")
    rows = [line.split("\t") for line in lines]
    events = [Event(*row) for row in rows if len(row) == len(Event._fields) and row[1] == job]
    requeues = [
        event
        for number, event in enumerate(events, 1)
        # Whether SLURM requeued a job that it stopped shows only when that starts again.
        if event.event in ("requeued", "failed") or (event.event == "stopped" and number < len(events))
    ]
    has_given_up = bool(events) and events[-1].event == "gave-up"
    return Restarts(requeues, events[-1] if has_given_up else None)
