"""How often an independent classifier agrees with the labels asked of an adapter's run, at each scale.

The judge is a logistic regression on dinov2-small's embeddings of real training images. Its accuracy is
measured on the run's held-out images. Each scale's samples are saved in RUN/judged, one class to a row.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

import scoresteer as ss
from scoresteer.evaluation.data import choose, to_pixels
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import cache_dir
from scoresteer.networks.vision import Vision
from scoresteer.records.run import Run

SIDE, EXAMPLES = 112, 1000


class Judge:
    def __init__(self, data):
        self.vision = Vision("facebook/dinov2-small")
        self.vision.side = SIDE
        path = cache_dir("judges") / f"{data.info.fingerprint}.pt"
        if not path.exists():
            torch.save(self.fit(data), path)
        self.weights, self.accuracy = torch.load(path)

    def embed(self, x):
        return F.pad(F.normalize(torch.cat([self.vision(part) for part in x.split(16)])), (0, 1), value=1)

    def fit(self, data):
        images, labels = data.images(choose(data.info.count, EXAMPLES))
        features = self.embed(images / 127.5 - 1)
        weights = torch.zeros(features.shape[1], len(data.info.classes), requires_grad=True)
        optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

        def loss():
            optimizer.zero_grad()
            (value := F.cross_entropy(features @ weights, labels) + 5e-5 * weights.square().sum()).backward()
            return value

        optimizer.step(loss)
        self.weights = weights.detach()
        held_out = map(data.on_after_batch_transfer, data.val_dataloader())
        return self.weights, torch.cat([self(x) == y["label"] for x, y, _ in held_out]).float().mean().item()

    def __call__(self, x):
        return (self.embed(x) @ self.weights).argmax(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", default=[4, 6])
    parser.add_argument("--each", type=int, default=10, help="samples per class")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--interval", type=float, nargs=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data = ss.ShardDataModule(**Run(arguments.run).describe()["config"]["data"])
    judge, model = Judge(data), ss.load(arguments.run, device="cpu")
    labels = torch.arange(len(data.info.classes)).repeat_interleave(arguments.each)
    print(f"The judge agrees with {judge.accuracy:.1%} of {data.info.validation_count} held-out images.")
    for scale in arguments.scales:
        guided = ss.steering.CFG(model, scale, arguments.interval)
        images = to_pixels(
            model.decode(ss.sample(guided, len(labels), labels, arguments.steps, arguments.seed))
        )
        right = (judge(images / 127.5 - 1) == labels).view(-1, arguments.each)
        sheet = images.unflatten(0, right.shape)
        save_sheet(arguments.run / "judged" / f"scale-{scale:g}.png", sheet, torch.ones_like(right))
        share = right.float().mean().item()
        print(f"scale {scale:g}: {share:.1%} of {len(labels)}, {share / judge.accuracy:.0%} of the real rate")
        print("  by class:", dict(zip(data.info.classes, right.sum(1).tolist(), strict=True)), flush=True)
