"""`evaluate --search` against the full grid of 7 scales on the demo's model, in ten seeds.

A sample depends on its seed and index alone, so each is generated once and given to both sides; the samples
that a side asks for are counted.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.common import report
from benchmarks.evaluation.common import DEVICE, SCALES, demo
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.requests import requests
from scoresteer.networks.hardware import keep_freed_memory
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep

N = 800
STEPS = 8
SEEDS = 10


def both(model, data, seed):
    """Return the search's share of the grid's samples, and whether it found the winner or a tie."""
    settings = Evaluation(n=N, steps=STEPS, scales=SCALES, features="classifier", seed=seed)
    sweep = cfg_sweep(model, settings)
    labels = requests(data, ("label",), N).labels
    samples = {scale: sweep.generate(scale, torch.arange(N), labels) for scale in SCALES}

    def run(search):
        sizes = []

        def generate(scale, index, condition):
            sizes.append(len(index))
            return samples[scale][index]

        grid = Grid(data, settings.model_copy(update={"search": search}), DEVICE)
        with tempfile.TemporaryDirectory() as folder:
            return grid(replace(sweep, generate=generate), Path(folder)), sum(sizes)

    full, full_count = run(search=False)
    searched, searched_count = run(search=True)
    found = searched.best.name
    print(f"seed {seed}: the grid {full.best.name} (ties: {full.ties}), the search {found}", flush=True)
    return searched_count / full_count, found == full.best.name, found in full.ties


def main():
    keep_freed_memory()  # as the commands do
    model, data = demo()
    shares, same, tied = zip(*(both(model, data, seed) for seed in range(SEEDS)), strict=True)
    report(
        "samples of a search", [100 * share for share in shares], "%", same_winner=sum(same), tie=sum(tied)
    )


if __name__ == "__main__":
    main()
