"""Time a DiT-B/2 on one GPU beside diffusers', in training and in sampling.

    python -m benchmarks.training.gpu

Ours is what a user gets by default: `scoresteer train`, with the speed that it logs, then
`ss.write_samples`, which includes opening the run and writing the samples. It needs diffusers and no
download. `--device cpu` rehearses every line at a toy size. On a GPU the exit status is 1 if a target is
missed. `scoresteer doctor` checks that the GPU's results are right.
"""

import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import typer

import scoresteer as ss
from benchmarks.common import report, scoresteer, seconds, speedups
from scoresteer.callbacks.utilisation import chip
from scoresteer.records.run import Run

SHAPE = (4, 32, 32)  # the latents of a 256-pixel image
CLASSES = 1000
SCALE = 1.5
WARMUP = 2  # windows that are not counted; they hold the compilation
WINDOWS = 5
TRAINING_TARGET = 2.0
UTILISATION_TARGET = 0.45
SAMPLING_TARGET = 2.0


@dataclass(frozen=True)
class Size:
    heads: int  # of 64 channels each
    depth: int
    batch: int  # of training
    window: int  # training steps in each timing
    samples: int  # in each timing
    sampling_batch: int  # diffusers'; ours is the default
    steps: int  # of the solver


DIT_B = Size(heads=12, depth=12, batch=256, window=50, samples=8192, sampling_batch=128, steps=20)
TOY = Size(heads=1, depth=1, batch=2, window=1, samples=2, sampling_batch=2, steps=2)


def finish(device):
    torch.get_device_module(device).synchronize()


def train_ours(folder, size, device):
    """Train on random latents with the command's defaults: Muon, EMAs, a loader, logging and checkpoints."""
    latents = np.random.default_rng(0).standard_normal((4 * CLASSES, *SHAPE), np.float32)
    np.savez(folder / "latents.npz", samples=latents, labels=np.arange(len(latents)) % CLASSES)
    config = {
        "data": {"path": str(folder / "latents.npz"), "batch_size": size.batch},
        "model.transformer": {"width": 64 * size.heads, "depth": size.depth, "heads": size.heads, "patch": 2},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    scoresteer(
        "train",
        folder / "config.yaml",
        f"--out={folder / 'run'}",
        f"trainer={{accelerator: {device.type}, devices: 1, log_every_n_steps: {size.window}}}",
        f"trainer.max_steps={(WARMUP + WINDOWS + 1) * size.window}",  # the last window has the final save
    )
    return Run(folder / "run")


def logged(run, key):
    """Return the figure in each counted window, or nothing if the run did not log it."""
    return [row[key] for row in run.history() if key in row][WARMUP : WARMUP + WINDOWS]


def train_theirs(network, size, device):
    """Return images/s in a bare loop: eager bf16, fused AdamW and clipping; no loader, EMA or log."""
    x = torch.randn(size.batch, *SHAPE, device=device)
    labels = torch.randint(CLASSES, (size.batch,), device=device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def window():
        for _ in range(size.window):
            t = torch.rand(len(x), device=device)
            noise = torch.randn_like(x)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                output = network(x.lerp(noise, t[:, None, None, None]), 1000 * t, class_labels=labels).sample
            F.mse_loss(output.float(), noise - x).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        finish(device)

    return [size.batch * size.window / seconds(window) for _ in range(WARMUP + WINDOWS)][WARMUP:]


def sample_ours(run, size, device):
    with tempfile.TemporaryDirectory() as out:
        ss.write_samples(run.path, out, n=size.samples, scale=SCALE, steps=size.steps, device=device)


@torch.no_grad()
def sample_theirs(network, size):
    """Sample as `DiTPipeline` does, less its VAE: DPM-Solver++(2M), with both branches of CFG in a batch."""
    device = network.device
    scheduler = diffusers.DPMSolverMultistepScheduler()
    labels = torch.arange(size.samples, device=device) % CLASSES
    for part in labels.split(size.sampling_batch):
        both = torch.cat([part, torch.full_like(part, CLASSES)])
        x = torch.randn(len(part), *SHAPE, device=device, dtype=network.dtype)
        scheduler.set_timesteps(size.steps)
        for t in scheduler.timesteps:
            times = t.to(device).expand(len(both))
            conditional, unconditional = network(torch.cat([x, x]), times, class_labels=both).sample.chunk(2)
            x = scheduler.step(unconditional.lerp(conditional, SCALE), t, x).prev_sample
    finish(device)


def millions(model):
    return round(sum(parameter.numel() for parameter in model.parameters()) / 1e6)


def meets(name, values, target, unit="x", **details):
    """Report the figure, and return whether its median reaches the target."""
    report(name, values, unit, target=target, **details)
    return statistics.median(values) >= target


def race_training(run, peer, size, where):
    """Report our logged speed against the peer's, and our utilisation. Return whether both meet targets."""
    rates = logged(run, "speed/images_per_second")
    peer_rates = train_theirs(peer, size, peer.device)
    details = {
        "images/s, ours and theirs": [round(statistics.median(side)) for side in (rates, peer_rates)],
        "million weights": [millions(ss.load(run.path, device="cpu")), millions(peer)],
    }
    ratios = [ours / theirs for ours, theirs in zip(rates, peer_rates, strict=True)]
    is_fast = meets(f"DiT-B/2 training against diffusers, {where}", ratios, TRAINING_TARGET, **details)
    shares = logged(run, "speed/mfu")
    if not shares:
        print("Utilisation is not measured, since this chip's peak is not known.")
        return is_fast
    return meets(f"DiT-B/2 utilisation, {where}", shares, UTILISATION_TARGET, " of the peak") and is_fast


def race_sampling(run, peer, size, where):
    """Report the ratio of later calls, and the first calls' times, of which ours holds the compilation."""
    device = peer.device
    peer.eval().to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    ours = partial(sample_ours, run, size, device)
    theirs = partial(sample_theirs, peer, size)
    first = {"seconds of a first call, ours and theirs": [round(seconds(side), 1) for side in (ours, theirs)]}
    ratios = speedups(ours, theirs)
    return meets(f"DiT-B/2 sampling against diffusers, {where}", ratios, SAMPLING_TARGET, **first)


def main(device: str = "cuda"):
    place = torch.device(device)
    real = place.type == "cuda"
    if real and not torch.cuda.is_available():
        sys.exit("This machine has no GPU. `--device cpu` rehearses the script.")
    size = DIT_B if real else TOY
    with tempfile.TemporaryDirectory() as folder:
        run = train_ours(Path(folder), size, place)  # first, while it has the GPU to itself
        peer = diffusers.DiTTransformer2DModel(size.heads, 64, SHAPE[0], num_layers=size.depth).to(place)
        where = f"on {chip(place) or 'a CPU (a rehearsal at a toy size)'} with torch {torch.__version__}"
        met = [race_training(run, peer, size, where), race_sampling(run, peer, size, where)]
    if real and not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    typer.run(main)
