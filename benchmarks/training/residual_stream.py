"""What a bfloat16 residual stream costs in accuracy, beside autocast with a float32 stream, on any device."""

import argparse
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

import scoresteer as ss
from scoresteer.diffusion.randomness import Randomness
from scoresteer.networks.hardware import default_device
from scoresteer.pixels import from_pixels

MODES = ("float32", "float32 stream", "bfloat16 stream")
BATCH = 32


@contextmanager
def computing(mode: str, device: torch.device) -> Iterator[None]:
    stream = patch("scoresteer.networks.transformer.has_bfloat16_stream", lambda _: mode == "bfloat16 stream")
    with stream, torch.autocast(device.type, torch.bfloat16, enabled=mode != "float32"):
        yield


def loss(model: ss.Denoiser, x: Tensor, labels: Tensor, seed: int) -> Tensor:
    randomness = Randomness.of(seed, torch.arange(len(x), device=x.device))
    return ss.ConditionalDSM(model).losses(model, x, labels, randomness).figures["loss"].mean()


def trained(start: ss.Denoiser, mode: str, x: Tensor, labels: Tensor, steps: int) -> ss.Denoiser:
    model = copy.deepcopy(start)
    objective = ss.ConditionalDSM(model)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        rows = torch.arange(step * BATCH, (step + 1) * BATCH, device=x.device) % len(x)
        with computing(mode, x.device):
            losses = objective.losses(model, x[rows], labels[rows], Randomness.of(step, rows))
        optimizer.zero_grad()
        losses.figures["loss"].mean().backward()
        optimizer.step()
        schedule.step()
    return model


def error(found: Tensor, exact: Tensor) -> str:
    return f"{(found - exact).norm() / exact.norm():.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    device = default_device()
    data = ss.ShardDataModule("bundled:fashion-mnist")
    torch.manual_seed(0)
    pixels, labels = data.images(torch.randperm(data.info.count))
    x = from_pixels(pixels).to(device)
    labels = labels.to(device)
    classes = data.info.classes
    sizes = {"width": 64, "depth": arguments.depth, "heads": 2, "patch": 4}
    network = ss.networks.Transformer(x.shape[1:], **sizes, label=len(classes))
    start = ss.NetworkDenoiser(network, x.shape[1:], classes=classes).to(device)
    models = {mode: trained(start, mode, x[512:], labels[512:], arguments.steps) for mode in MODES}

    model = models["float32"]
    samples = {}
    gradients = {}
    for mode in MODES:
        with computing(mode, device):
            samples[mode] = ss.sample(ss.steering.CFG(model, 2), 32, labels[:32])
        with computing(mode, device):
            value = loss(model, x[:BATCH], labels[:BATCH], 0)
        gradients[mode] = torch.cat([g.flatten() for g in torch.autograd.grad(value, [*model.parameters()])])
    print("| precision | error of samples | error of a gradient | held-out loss after training in it |")
    print("|---|---|---|---|")
    for mode in MODES:
        with torch.no_grad():
            held_out = loss(models[mode], x[:512], labels[:512], 0)
        errors = [error(each[mode], each["float32"]) for each in (samples, gradients)]
        print(f"| {mode} | {' | '.join(errors)} | {held_out:.4f} |")


if __name__ == "__main__":
    main()
