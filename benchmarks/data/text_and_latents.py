"""Through the command line: a model that follows prompts, and a model of a real VAE's latents.

Both train the `demo` preset on the bundled Fashion-MNIST images. `key=value` arguments go to `train`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import scoresteer as ss
from benchmarks.common import FASHION_CLASSES, scoresteer
from scoresteer.datamodules.samples.images import read_image
from scoresteer.datamodules.samples.labels import read_classes
from scoresteer.datamodules.sources.arrays import read_idx
from scoresteer.evaluation.classifier import SmallClassifier, trained_weights
from scoresteer.pixels import from_pixels

ASSETS = FASHION_CLASSES.parent
CLASSES = read_classes(FASHION_CLASSES)
TEMPLATES = ["a photo of a {}", "{}", "a {} on a black background", "product picture: {}", "this is a {}"]
UNSEEN = "an image showing one {}"


def pack(out, count, *options):
    images = read_idx(ASSETS / "fashion-mnist-images-idx3-ubyte.gz")[:count]
    labels = read_idx(ASSETS / "fashion-mnist-labels-idx1-ubyte.gz")[:count]
    captions = [TEMPLATES[n % len(TEMPLATES)].format(CLASSES[y].lower()) for n, y in enumerate(labels)]
    np.savez(out / "source.npz", images=images, labels=labels, captions=captions)
    scoresteer("pack", out / "source.npz", "--out", out / "shards", "--classes", FASHION_CLASSES, *options)


def train(out, *settings):
    fixed = [f"data.path={out / 'shards'}", "wandb.mode=disabled", "evaluation.every=0"]
    scoresteer("train", "demo", "--out", out / "run", *fixed, *settings)


def text(out, settings):
    """The model never sees a label. A classifier of the real images checks its samples."""
    pack(out, 10_000, "--validation", 500, "--text-encoder", "sentence-transformers/all-MiniLM-L6-v2")
    train(out, "data.conditions=[text]", *settings)
    data = ss.ShardDataModule(out / "shards", batch_size=500)
    classifier = SmallClassifier(1, len(CLASSES)).eval()
    classifier.load_state_dict(trained_weights(data, torch.device("cpu")))

    def agreement(x, labels):
        return f"{(classifier(x)[1].argmax(1) == labels).float().mean():.1%}"

    [(x, condition, _)] = map(data.on_after_batch_transfer, data.val_dataloader())
    print("The classifier's accuracy on held-out real images:", agreement(x, condition["label"]))
    for number, (template, scale) in enumerate([(TEMPLATES[0], 1), (TEMPLATES[0], 2), (UNSEEN, 2)]):
        prompts = [f"--prompt={template.format(name.lower())}" for name in CLASSES]
        folder = out / f"samples-{number}"
        scoresteer("sample", out / "run", "--out", folder, "--n", 500, "--scale", scale, *prompts)
        x = from_pixels(torch.stack([read_image(path) for path in sorted(folder.glob("images/*.png"))]))
        print(f"{template!r} at scale {scale}:", agreement(x, torch.arange(500) % len(CLASSES)))


def latent(out, settings):
    """Small, since the VAE is slow on a CPU: 500 images of 32 pixels, whose latents are 4x4x4."""
    pack(out, 500, "--size", 32, "--autoencoder", "stabilityai/sd-vae-ft-mse")
    recipe = ["model.transformer.patch=1", "optimizer.lr=5e-3", "optimizer.decay=0.5"]
    train(out, *recipe, "trainer.max_steps=1000", *settings)
    scoresteer("sample", out / "run", "--out", out / "samples", "--n", 30, "--scale", 2)
    result = json.loads(scoresteer("evaluate", out / "run", "--scales", "0,2", "--n", 50, "--json"))
    print(json.dumps(result, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["text", "latent"])
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    check = text if options.check == "text" else latent
    check(options.out, options.settings)


if __name__ == "__main__":
    main()
