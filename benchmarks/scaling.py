"""Training speed of two one-thread ranks against one, on the demo's model and its global batch.

python benchmarks/scaling.py
"""

import os
import statistics
import subprocess
import sys
import tempfile

from scoresteer.records.run import Run


def images_per_second(devices):
    """The median over windows of ten steps, after the first."""
    job = [
        f"trainer.devices={devices}",
        "trainer.max_steps=90",
        "trainer.log_every_n_steps=10",
        "evaluation.every=0",
    ]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "scoresteer", "demo", "--out", out, *job]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
        speeds = [
            row["speed/images_per_second"] for row in Run(out).history() if "speed/images_per_second" in row
        ][1:]
    print(
        f"{devices} rank(s): {statistics.median(speeds):.0f} images/s ({min(speeds):.0f} to {max(speeds):.0f})"
    )
    return statistics.median(speeds)


if __name__ == "__main__":
    one, two = images_per_second(1), images_per_second(2)
    print(f"Two ranks are {two / one:.2f} times as fast.")
