"""How often an independent classifier agrees with the labels asked of an adapter's run, at each scale.

The classifier is a logistic regression on dinov2-small's embeddings of real training images. Its accuracy is
measured on the run's held-out images. Each scale's samples are saved in RUN/labelled, one class to a row.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F

import scoresteer as ss
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import cache_dir
from scoresteer.networks.vision import Vision
from scoresteer.pixels import from_pixels, to_pixels
from scoresteer.records.run import Run

EXAMPLES = 1000
DECAY = 1e-2


class LinearProbe:
    """Maps images (B, C, H, W) in [-1, 1] to their classes."""

    def __init__(self, data):
        self.vision = Vision("facebook/dinov2-small")
        path = cache_dir("probes") / f"dinov2-small-{data.info.fingerprint}.pt"
        if not path.exists():
            images, labels = data.images(choose(data.info.count, EXAMPLES))
            held_out = map(data.on_after_batch_transfer, data.val_dataloader())
            tests = zip(*((self.embed(x), y["label"]) for x, y, _ in held_out), strict=True)
            torch.save((self.embed(from_pixels(images)), labels, *map(torch.cat, tests)), path)
        features, labels, tests, answers = torch.load(path)
        self.mean = features.mean(0)
        self.std = features.std(0)
        self.weights = torch.zeros(features.shape[1], len(data.info.classes), requires_grad=True)
        optimizer = torch.optim.LBFGS([self.weights], max_iter=200, line_search_fn="strong_wolfe")

        def loss():
            optimizer.zero_grad()
            value = F.cross_entropy(self.logits(features), labels) + DECAY * self.weights.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        self.accuracy = (self.logits(tests).argmax(1) == answers).float().mean().item()

    def embed(self, x):
        return torch.cat([self.vision(part) for part in x.split(4)])

    def logits(self, features):
        return (features - self.mean) / self.std @ self.weights

    def __call__(self, x):
        return self.logits(self.embed(x)).argmax(1)


def relative_error(share, count):
    """Return the standard error of a share, over that share."""
    return math.sqrt((1 - share) / max(1, share * count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", default=[8])
    parser.add_argument("--each", type=int, default=20, help="samples per class")
    parser.add_argument("--sampler", default="sde")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--interval", type=float, nargs=2, default=[0.8, 5])
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    data = ss.ShardDataModule(**Run(arguments.run).describe()["config"]["data"])
    probe = LinearProbe(data)
    model = ss.load(arguments.run, device="cpu")
    labels = torch.arange(len(data.info.classes)).repeat_interleave(arguments.each)
    print(f"The classifier agrees with {probe.accuracy:.1%} of {data.info.validation_count} held-out images.")
    for scale in arguments.scales:
        guided = ss.steering.CFG(model, scale, arguments.interval)
        samples = ss.sample(guided, len(labels), labels, arguments.steps, arguments.seed, arguments.sampler)
        images = to_pixels(model.decode(samples))
        right = (probe(from_pixels(images)) == labels).view(-1, arguments.each)
        sheet = images.unflatten(0, right.shape)
        save_sheet(arguments.run / "labelled" / f"scale-{scale:g}.png", sheet, torch.ones_like(right))
        share = right.float().mean().item()
        ratio = share / probe.accuracy
        error = relative_error(share, len(labels))
        both = math.hypot(error, relative_error(probe.accuracy, data.info.validation_count))
        print(
            f"scale {scale:g}: {share:.1%} ± {share * error:.1%} of {len(labels)}, "
            f"{ratio:.0%} ± {ratio * both:.0%} of the real rate"
        )
        print("  by class:", dict(zip(data.info.classes, right.sum(1).tolist(), strict=True)), flush=True)


if __name__ == "__main__":
    main()
