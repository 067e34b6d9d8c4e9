"""Hit a two-rank run with many signals, and compare it with a run that was left alone.

    python -m benchmarks.training.soak --count 50

The tests run the same harness, tests/cluster/soak.py, with a few faults.
"""

import tempfile
from collections import Counter
from pathlib import Path

import typer

from tests.cluster.soak import soak


def main(count: int = 50, seed: int = 0, out: Path | None = None):
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        faults = soak("bundled:fashion-mnist", folder, count, seed)
    moments = dict(Counter(moment for *_, moment in faults))
    print(f"{count} faults, {moments}: weights, EMAs, optimiser and evaluations are identical.")


if __name__ == "__main__":
    typer.run(main)
