"""`ss.status`, and its result in words."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from scoresteer.launch.overview import Overview, overviews, rankings
from scoresteer.records.figures import with_interval
from scoresteer.records.result import Result
from scoresteer.records.run import find_runs
from scoresteer.terminal import printable

SILENT = "silent: it takes no steps, and may be starting, scoring, suspended or hung"


@dataclass(frozen=True)
class Status:
    runs: list[Overview]

    def __repr__(self) -> str:
        return printable("\n\n".join([*map(_describe, self.runs), *_rankings(self.runs)]))


def status(*runs: str | os.PathLike[str]) -> Status:
    """Return the job state, step, speed, last checkpoint and best result of runs or sweeps."""
    return Status(overviews(find_runs([Path(path) for path in runs])))


def _describe(overview: Overview) -> str:
    progress = overview.progress
    best = overview.headline
    check = overview.check
    requeues = overview.restarts.requeues
    is_timed = progress.state == "running" and progress.seconds_left
    lines = {
        "run": overview.run.path,
        "state": SILENT if progress.state == "silent" else progress.state,
        "updated": overview.age_seconds is not None and f"{timedelta(seconds=overview.age_seconds)} ago",
        "job": progress.job and f"{progress.job} ({overview.job_state or 'not in the queue'})",
        "requeued": requeues and f"{len(requeues)} time(s), last {requeues[-1]}",
        "GAVE UP": overview.restarts.gave_up,
        "error": progress.error,
        "damaged": " ".join(overview.damaged),
        "step": f"{progress.step or 0:,}",
        "speed": progress.images_per_second and f"{progress.images_per_second:,.0f} images/s",
        "time left": is_timed and timedelta(seconds=progress.seconds_left or 0),
        "last checkpoint": f"step {overview.last_checkpoint:,}" if overview.last_checkpoint else "none",
        "best scale": best and _best(best),
        "tied with": best and "; ".join(best.ties),
        "REGRESSION": _regression(overview),
        "reward": check and f"{check.reward:.4g}, at a KL of {check.kl:.3g} (step {check.step:,})",
        "REWARD HACKING": _hacking(overview.last_unhacked_step),
    }
    return "\n".join(f"{name:<16}{value}" for name, value in lines.items() if value)


def _best(result: Result) -> str:
    cell = result.best
    protocol = result.protocol
    figure = f"{protocol.names[0]} {_distance(result)}"
    return f"{cell.name} ({figure}, n={protocol.n:,}, at step {result.step:,})"


def _distance(result: Result) -> str:
    return with_interval("distance", result.best.distance, result.best.distance_error)


def _regression(overview: Overview) -> str | None:
    entry = overview.regression
    if entry is None or entry.regression is None:
        return None
    line = f"{entry.metric} {entry.distance:.2f} at step {entry.step:,}, "
    line += f"from {entry.regression.distance:.2f} at step {entry.regression.step:,}"
    return line if overview.recovered_at is None else f"{line}; recovered at step {overview.recovered_at:,}"


def _hacking(last_unhacked_step: int | None) -> str | None:
    if last_unhacked_step is None:
        return None
    if last_unhacked_step == 0:
        return "at the newest check, and only the base passed"
    return f"at the newest check; the last to pass was step {last_unhacked_step:,}"


def _rankings(found: list[Overview]) -> Iterator[str]:
    tables, apart = rankings(found)
    for table in tables:
        protocol = table[0][1].protocol
        lines = [
            f"Ranked by {protocol.names[0]}, n={protocol.n:,}:",
            f"{'distance, with 95% interval':>28}{'scale':>7}{'step':>11}  run",
        ]
        for run, result in table:
            cell = result.best
            lines.append(f"{_distance(result):>28}{cell.scale:7g}{result.step:11,}  {run.path}")
        yield "\n".join(lines)
    for run in apart:
        yield f"Not ranked, as no other run has its features, data and sampling settings: {run.path}"
