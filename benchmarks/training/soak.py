"""Hit two-rank runs with many faults, and compare each with a run that was left alone.

    python -m benchmarks.training.soak --count 200

A full disk is among the faults only for root, who may mount a small one. The tests run the same harness,
tests/cluster/soak.py, with a few faults.
"""

import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

import typer

from tests.cluster.soak import all_faults, soak
from tests.support import small_disk


def main(count: int = 200, seed: int = 0, hang_seconds: int = 5, out: Path | None = None):
    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk"), "64m") as disk:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        faults = list(itertools.islice(itertools.cycle(all_faults(disk is not None)), count))
        random.Random(seed).shuffle(faults)
        soak("bundled:fashion-mnist", folder, faults, 250, seed, disk, hang_seconds)
    for counts in map(Counter, zip(*faults, strict=True)):
        print(dict(counts))
    print(f"After {count} faults, the weights, EMAs, optimiser and evaluations are identical.")


if __name__ == "__main__":
    typer.run(main)
