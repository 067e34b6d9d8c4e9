"""`scoresteer status`."""

import json as jsonlib

from scoresteer.launch import status as job
from scoresteer.launch.cli.options import Json, Runs


def status(runs: Runs, json: Json = False) -> None:
    """Show each run's job state, step, speed, time left, last checkpoint and best scale, and rank them."""
    found = job.status(*runs)
    if json:
        values = [overview.plain() for overview in found.runs]
        print(jsonlib.dumps(values[0] if len(values) == 1 else values, indent=2))
    else:
        print(found)
