"""How well a ControlNet or an IP-Adapter follows conditioning images that it never trained on.

It samples for the first images of HELD_OUT, and again with those shuffled among the samples. Classes
are judged by the grid's classifier. RUN/followed.png has the real images, then both sets of samples.
"""

import argparse
from pathlib import Path

import torch

import scoresteer as ss
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.pixels import from_pixels, to_pixels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("shards", help="labelled shards, for the classifier")
    parser.add_argument("held_out", help="shards of other images of the same classes")
    parser.add_argument("--scale", type=float, default=2)
    parser.add_argument("--n", type=int, default=256)
    arguments = parser.parse_args()

    pixels, labels = ss.ShardDataModule(arguments.held_out).images(torch.arange(arguments.n))
    real = from_pixels(pixels)
    classifier = load_features("classifier", None, ss.ShardDataModule(arguments.shards), real.device)
    model = ss.load(arguments.run, device="cpu")
    guided = ss.steering.CFG(model, arguments.scale)
    condition = model.derive(real, {})

    def agreement(images):
        logits = classifier.extract(images)[1]
        return (logits.argmax(1) == labels).float().mean().item()

    print(f"{len(real)} real images: class {agreement(pixels):.1%}")
    rows = [pixels]
    for name, shift in {"own images": 0, "shuffled": 1}.items():
        asked = {field: value.roll(shift, 0) for field, value in condition.items()}
        samples = to_pixels(model.decode(ss.sample(guided, len(real), asked, 10)))
        [(figure, values)] = model.adherence(from_pixels(samples), condition, real).items()
        print(f"{name}: {figure} {values.mean():.3f}, class {agreement(samples):.1%}")
        rows.append(samples)
    sheet = torch.stack(rows)[:, :24]
    save_sheet(arguments.run / "followed.png", sheet, torch.ones(sheet.shape[:2], dtype=torch.bool))


if __name__ == "__main__":
    main()
