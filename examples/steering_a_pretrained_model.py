"""Steer google/ddpm-cifar10-32 by a gradient and by SMC, with no training.

    python examples/steering_a_pretrained_model.py FOLDER

Rows of the picture: the base, gradient guidance toward an ImageNet class, and SMC toward a black-box reward.
"""

import sys
from pathlib import Path

import torch
from torchvision.utils import save_image

import scoresteer as ss

N = 4
STEPS = 12
LABEL = "sports car"


def redness(x: torch.Tensor) -> list[float]:
    """Any function will do for SMC: this one returns a list, and has no gradient."""
    return (x[:, 0] - x[:, 1:].mean(1)).mean((1, 2)).tolist()


def main(folder: Path) -> None:
    model = ss.load("google/ddpm-cifar10-32")
    classifier = ss.steering.load_reward("classifier:timm/resnet18.a1_in1k")
    guided = ss.steering.RewardGuidance(model, classifier, scale=0.3, normalize=True)
    rows = {
        "base": ss.sample(model, N, steps=STEPS, sampler="sde"),
        "gradient": ss.sample(guided, N, LABEL, steps=STEPS, sampler="sde"),
        "smc": ss.steering.smc(model, redness, temperature=0.01, n=N, particles=6, steps=STEPS).samples,
    }
    label = guided.read([LABEL] * N).to(model.device)
    for name, x in rows.items():
        print(f"{name}: log p({LABEL}) {classifier(x, label).mean():.1f}, redness {sum(redness(x)) / N:.2f}")
    folder.mkdir(parents=True, exist_ok=True)
    enlarged = torch.nn.functional.interpolate(torch.cat(list(rows.values())), scale_factor=3)
    save_image(enlarged / 2 + 0.5, folder / "steered-cifar10.png", nrow=N)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
