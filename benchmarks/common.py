"""What the benchmarks share: their data, their folder, and how a ratio is timed and reported."""

import json
import os
import statistics
import time
from importlib import resources
from pathlib import Path

OUT = Path(os.environ.get("SCORESTEER_BENCHMARKS", "runs/benchmarks")).absolute()
FIGURES = OUT / "figures.jsonl"
# Each source is whatever `scoresteer pack` takes. Fashion-MNIST's default is where Debian's package puts it.
SOURCES = {
    "fashion": os.environ.get(
        "FASHION_MNIST", "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"
    ),
    "cifar": os.environ.get("CIFAR10", "data/cifar10"),
}


def shards(name):
    """The folder of shards for `fashion` or `cifar`, packed on first use."""
    import scoresteer as ss

    if not (folder := OUT / f"{name}-shards").exists():
        classes = Path(str(resources.files("scoresteer") / "assets" / "classes.txt"))
        ss.pack(Path(SOURCES[name]), folder, **{"classes": classes} if name == "fashion" else {})
    return folder


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speedups(ours, peer, repeats=3):
    """The peer's time over ours, for turns taken alternately, so that a drift in load falls on both."""
    return [seconds(peer) / seconds(ours) for _ in range(repeats)]


def describe(name, values, unit, **details):
    median, low, high = statistics.median(values), min(values), max(values)
    extra = "".join(f"; {key} {value}" for key, value in details.items())
    return f"{name}: {median:.3g}{unit} ({low:.3g} to {high:.3g}, {len(values)} runs){extra}"


def report(name, values, unit="x", **details):
    """Print a figure as its median and range, and add it to `FIGURES`."""
    print(describe(name, values, unit, **details), flush=True)
    OUT.mkdir(parents=True, exist_ok=True)
    with FIGURES.open("a") as file:
        file.write(json.dumps({"name": name, "values": list(values), "unit": unit, **details}) + "\n")
