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
from scoresteer.settings.evaluation import Evaluation

N, STEPS = 800, 8
opened, data = demo()


def both(seed):
    settings = Evaluation(n=N, steps=STEPS, scales=SCALES, features="classifier", seed=seed)
    sweep, index, asked = opened.sweep(settings), torch.arange(N), []
    labels = requests(data, ("label",), N).labels
    samples = {scale: sweep.generate(scale, index, labels) for scale in SCALES}

    def generate(scale, index, condition):
        asked[-1] += len(index)
        return samples[scale][index]

    def run(search):
        asked.append(0)
        grid = Grid(data, settings.model_copy(update={"search": search}), DEVICE)
        with tempfile.TemporaryDirectory() as folder:
            return grid(replace(sweep, generate=generate), Path(folder))

    full, found = run(False), run(True).best.name
    print(f"seed {seed}: the grid {full.best.name} (ties: {full.ties}), the search {found}", flush=True)
    return asked[1] / asked[0], found == full.best.name, found in full.ties


shares, same, tied = zip(*map(both, range(10)), strict=True)
report("samples of a search", [100 * share for share in shares], "%", same_winner=sum(same), tie=sum(tied))
