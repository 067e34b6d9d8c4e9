"""`scoresteer status`."""

import json as jsonlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from scoresteer.launch import slurm
from scoresteer.launch.commands.options import Json, Runs
from scoresteer.records.figures import Z95
from scoresteer.records.run import Run, find_runs
from scoresteer.records.watch import FOLDER, Check

REWARD = "{reward:.4g}, at a KL of {kl:.3g} (step {step:,})"
BEST = "{name} ({metric} {distance:.2f} ± {margin:.2f}, n={n:,}, at step {step:,})"


def status(runs: Runs, json: Json = False) -> None:
    """Show each run's job state, step, speed, time left, last checkpoint and best scale, and rank them."""
    found = [_status(run) for run in find_runs(runs)]
    if json:
        print(jsonlib.dumps(found[0] if len(found) == 1 else found, indent=2))
    else:
        print("\n\n".join([*map(_describe, found), *_rankings(found)]))


def _status(run: Run) -> dict[str, Any]:
    values: dict[str, Any] = dict.fromkeys(
        ("state", "step", "images_per_second", "seconds_left", "job", "error")
    )
    values |= run.read_status()
    queue = slurm.job_state(values["job"])
    if queue == "PENDING":
        values["state"] = "queued"
    elif values["state"] in ("running", "submitted") and not queue:
        with suppress(PermissionError):  # someone else's run: take its word
            values["state"] = "running" if run.is_training() else "died"
    best, result = None, run.latest_result()
    if result:
        best = {"step": result.step, "metric": result.protocol.names[0], "n": result.protocol.n}
        best |= {"protocol": result.protocol.key, "name": result.best.name, "ties": result.ties}
        best["margin"] = Z95 * result.best.distance_error
        best |= result.best.model_dump(include={"scale", "distance", "distance_error"})
    checks, checkpoint = Check.all_in(run.path / FOLDER), max(run.checkpoints(), default=None)
    values["reward"] = checks[-1].model_dump(include={"step", "reward", "kl"}) if checks else None
    return {"run": str(run.path), **values, "job_state": queue, "last_checkpoint": checkpoint, "best": best}


def _describe(values: dict[str, Any]) -> str:
    running, best = values["state"] == "running", values["best"]
    lines = {
        "run": values["run"],
        "state": values["state"],
        "job": values["job"] and f"{values['job']} ({values['job_state'] or 'not in the queue'})",
        "error": values["error"],
        "step": f"{values['step'] or 0:,}",
        "speed": values["images_per_second"] and f"{values['images_per_second']:,.0f} images/s",
        "time left": running and values["seconds_left"] and timedelta(seconds=values["seconds_left"]),
        "last checkpoint": f"step {values['last_checkpoint']:,}" if values["last_checkpoint"] else "none",
        "best scale": best and BEST.format(**best),
        "reward": values["reward"] and REWARD.format(**values["reward"]),
        "tied with": best and "; ".join(best["ties"]),
    }
    return "\n".join(f"{name:<16}{value}" for name, value in lines.items() if value)


def _rankings(found: list[dict[str, Any]]) -> Iterator[str]:
    """The runs by their latest grids, best first. Only figures of one protocol are ranked together.

    Fine-tuned runs are left out: the nearest to the data is the one that moved least toward its reward.
    """
    groups = defaultdict(list)
    for values in (values for values in found if values["best"] and not values["reward"]):
        groups[values["best"]["protocol"]].append(values["best"] | {"run": values["run"]})
    for group in (group for group in groups.values() if len(group) > 1):
        row = "{distance:10.2f} ± {margin:<7.2f}{scale:7g}{step:11,}  {run}"
        rows = [row.format(**best) for best in sorted(group, key=lambda best: best["distance"])]
        title = "Ranked by {metric}, n={n:,}:".format(**group[0])
        yield "\n".join([title, f"{'distance':>10} ± {'95%':<7}{'scale':>7}{'step':>11}  run", *rows])
    if len(groups) > 1:
        for [best] in (group for group in groups.values() if len(group) == 1):
            yield f"Not ranked, as no other run has its features, data and sampling settings: {best['run']}"
