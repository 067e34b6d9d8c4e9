"""Held-out real images, scored against a Fashion-MNIST whose classes have shares from 40% to 2.5%.

They stand for a perfect model. Their classes are asked for by the grid's rule, at random, or equally.
"""

from pathlib import Path

import numpy as np
import torch

import scoresteer as ss
from benchmarks.common import OUT, SOURCES
from scoresteer.datamodules.sources.arrays import read_idx
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import reference
from scoresteer.evaluation.requests import requests
from scoresteer.records.figures import Z95

COUNTS = [6000, 3000, 1500, 1125, 750, 750, 600, 525, 375, 375]
N = 1000
SEEDS = 400


def read(split):
    folder = Path(SOURCES["fashion"]).parent
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz")
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz")
    return images, labels


def long_tailed():
    folder = OUT / "long-tailed-shards"
    if not folder.exists():
        images, labels = read("train")
        kept = np.concatenate([np.flatnonzero(labels == k)[:count] for k, count in enumerate(COUNTS)])
        OUT.mkdir(parents=True, exist_ok=True)
        np.savez(OUT / "long-tailed.npz", images=images[kept], labels=labels[kept])
        ss.pack(OUT / "long-tailed.npz", folder)
    return ss.ShardDataModule(folder)


def main():
    data = long_tailed()
    features = load_features("classifier", None, data, torch.device("cpu"))
    real = reference(data, features, None, carry_on)
    images, classes = read("t10k")
    pool = torch.tensor(np.stack([images[classes == k] for k in range(10)]))  # (class, image, H, W)
    values, logits = (part.unflatten(0, (10, -1)) for part in features.extract(pool.flatten(0, 1)[:, None]))
    rules = {
        "the grid's rule": lambda: requests(data, ("label",), N).labels,
        "a random draw": lambda: torch.tensor(COUNTS).float().multinomial(N, replacement=True),
        "equal classes": lambda: torch.arange(N) % 10,
    }

    torch.manual_seed(0)
    for rule, ask in rules.items():
        found = []
        for _ in range(SEEDS):
            labels = ask()
            rows = torch.randint(pool.shape[1], (N,))
            strata = torch.zeros_like(labels) if rule == "a random draw" else labels
            measured = real.measure(values[labels, rows], logits[labels, rows], labels, True, strata)
            found.append(measured.scores())
        print(rule)
        for name in found[0].figures:
            value, error = torch.tensor([scores.figures[name] for scores in found]).T
            covered = ((value - value.mean()).abs() <= Z95 * error).float().mean()
            print(f"  {name:10} {value.mean():9.4g}, deviation {value.std():.3g}, coverage {covered:.1%}")


if __name__ == "__main__":
    main()
