"""Training speed of two one-thread ranks against one, on a small transformer, at equal global batch.

python -m benchmarks.training.scaling
"""

import statistics
import tempfile

from benchmarks.common import scoresteer
from scoresteer.records.run import Run

SPEED = "speed/images_per_second"


def images_per_second(devices, batch):
    """Return the median over windows of six steps, after the first."""
    job = [
        f"trainer.devices={devices}",
        f"data.batch_size={batch}",
        "model.transformer={width: 96, depth: 3, heads: 3, local: false, skip: false}",
        "trainer.max_steps=42",
        "trainer.log_every_n_steps=6",
        "evaluation.every=0",
    ]
    with tempfile.TemporaryDirectory() as out:
        scoresteer("demo", "--out", out, *job, one_thread=True)
        history = Run(out).history()
    speeds = [row[SPEED] for row in history if SPEED in row][1:]
    median = statistics.median(speeds)
    print(f"{devices} rank(s): {median:.0f} images/s ({min(speeds):.0f} to {max(speeds):.0f})")
    return median


def main():
    for batch in (64, 128):
        one = images_per_second(1, batch)
        two = images_per_second(2, batch)
        print(f"At batch {batch}, two ranks are {two / one:.2f} times as fast.")


if __name__ == "__main__":
    main()
