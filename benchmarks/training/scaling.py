"""Training speed of two one-thread ranks against one, on a small transformer, at equal global batch.

python -m benchmarks.training.scaling
"""

import os
import statistics
import subprocess
import sys
import tempfile

from scoresteer.records.run import Run


def images_per_second(devices, batch):
    """The median over windows of six steps, after the first."""
    job = [
        f"trainer.devices={devices}",
        f"data.batch_size={batch}",
        "model.transformer={width: 96, depth: 3, heads: 3, local: false, skip: false}",
        "trainer.max_steps=42",
        "trainer.log_every_n_steps=6",
        "evaluation.every=0",
    ]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "scoresteer", "demo", "--out", out, *job]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
        speeds = [
            row["speed/images_per_second"] for row in Run(out).history() if "speed/images_per_second" in row
        ][1:]
    median = statistics.median(speeds)
    print(f"{devices} rank(s): {median:.0f} images/s ({min(speeds):.0f} to {max(speeds):.0f})")
    return median


if __name__ == "__main__":
    for batch in (64, 128):
        one, two = images_per_second(1, batch), images_per_second(2, batch)
        print(f"At batch {batch}, two ranks are {two / one:.2f} times as fast.")
