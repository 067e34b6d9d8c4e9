"""Quality against training time on the full Fashion-MNIST, beside a tuned diffusers recipe.

    python benchmarks/time_to_quality.py train-images-idx3-ubyte.gz --out runs/time-to-quality

Both sides get the same images, cores, features, sample count and sampler steps, and each its best sampler and
guidance scale. Our clock covers the whole `scoresteer train` command; the peer's only its training loop.
"""

import copy
import json
import math
import subprocess
import sys
import time
from dataclasses import replace
from importlib import resources
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
import typer
from diffusers.training_utils import EMAModel

import scoresteer as ss
from scoresteer.evaluation.grid import Grid
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NULL, STEPS, SCALES = 10, 20, [1, 1.5, 2.5, 4]
BETAS = {"beta_schedule": "squaredcos_cap_v2"}
PEER_SAMPLERS = {
    "DDIM": lambda: diffusers.DDIMScheduler(**BETAS),
    "DDPM": lambda: diffusers.DDPMScheduler(**BETAS),
    "DPM-Solver++": lambda: diffusers.DPMSolverMultistepScheduler(**BETAS, thresholding=True),
}
# The demo preset, sized for a minute.
OURS = ["model.transformer={width: 64, depth: 4, heads: 2}", "data.batch_size=32", "optimizer.lr=1.5e-2"]


def peer_network():
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        sample_size=28,
        in_channels=1,
        out_channels=1,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        num_class_embeds=NULL + 1,
    ).to(DEVICE)


def train_peer(images, labels, seconds, batch):
    """DDPM loss, fused AdamW at 2e-3 with cosine decay, and EMA; in its fastest precision and layout."""
    scheduler = diffusers.DDPMScheduler(**BETAS)

    def backward(network, bf16):
        rows = torch.randint(len(images), (batch,), device=DEVICE)
        x, y = (
            images[rows] / 127.5 - 1,
            labels[rows].masked_fill(torch.rand(batch, device=DEVICE) < 0.1, NULL),
        )
        noise, t = torch.randn_like(x), torch.randint(1000, (batch,), device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            loss = F.mse_loss(network(scheduler.add_noise(x, noise, t), t, y).sample.float(), noise)
        loss.backward()
        return loss

    def step_time(option):
        network, times = peer_network().to(memory_format=option[1]), []
        while len(times) < 3 and sum(times) < 3:
            start = time.perf_counter()
            backward(network, option[0]).item()
            times.append(time.perf_counter() - start)
        return min(times)

    options = [(False, torch.contiguous_format), (False, torch.channels_last), (True, torch.channels_last)]
    timed = {option: step_time(option) for option in options}
    bf16, layout = min(timed, key=timed.get)
    network = peer_network().to(memory_format=layout)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, (0.9, 0.99), weight_decay=0, fused=True)
    ema, steps, start = EMAModel(network.parameters(), use_ema_warmup=True), 0, time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = (
            2e-3 * min(1, (steps + 1) / 20) * (1 + math.cos(math.pi * progress)) / 2
        )
        backward(network, bf16)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(network.parameters())
        steps += 1
    ema.copy_to(network.parameters())
    print(f"peer: {steps} steps; seconds per step by (bf16, layout): {timed}", flush=True)
    return {"weights": network.state_dict(), "images": steps * batch, "seconds": seconds, "bf16": bf16}


def peer_sweep(network, bf16, like, sampler):
    def generate(scale, index, labels):
        scheduler, generator = PEER_SAMPLERS[sampler](), torch.Generator().manual_seed(int(index[0]))
        scheduler.set_timesteps(STEPS)
        x, y = torch.randn(len(index), 1, 28, 28, generator=generator).to(DEVICE), labels.to(DEVICE)
        for t in scheduler.timesteps:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
                noise = network(x, t, y).sample.float()
                if scale != 1:
                    noise = network(x, t, torch.full_like(y, NULL)).sample.float().lerp(noise, scale)
            x = scheduler.step(noise, t, x, generator=generator).prev_sample
        return x

    return replace(like, generate=generate, method={"name": f"peer {sampler}"})


def best(grid, sweep_for, samplers, n, out):
    """Choose the sampler and then the scale on n / 5 samples, and score that choice on n."""

    def run(sampler, scales, count):
        trial = copy.copy(grid)
        trial.settings = grid.settings.model_copy(update={"scales": scales, "n": count})
        return trial(sweep_for(sampler), out).best

    sampler = min(samplers, key=lambda name: run(name, [1], n // 5).distance)
    cell = run(sampler, [run(sampler, SCALES, n // 5).scale], n)
    return {
        "sampler": sampler,
        **cell.model_dump(include={"scale", "distance", "distance_error", "agreement"}),
    }


def main(images: Path, out: Path = Path("runs/time-to-quality"), n: int = 1000, train_only: bool = False):
    shards, peer_file, clock_file = out / "shards", out / "peer.pt", out / "clock.json"
    if not shards.exists():
        ss.pack(images, shards, classes=Path(str(resources.files("scoresteer") / "assets" / "classes.txt")))
    data = ss.ShardDataModule(shards)
    if not clock_file.exists():
        pixels, labels = (part.to(DEVICE) for part in data.images(torch.arange(data.info.count)))
        torch.save(train_peer(pixels, labels, seconds=300, batch=32), peer_file)
        clock = {}
        for budget in (20, 50):
            job = [
                f"data.path={shards}",
                "trainer.max_steps=null",
                f"trainer.max_time={budget}",
                "evaluation.every=0",
            ]
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "scoresteer", "demo", "--out", out / f"{budget}", *job, *OURS],
                check=True,
            )
            clock[budget] = time.perf_counter() - start
        clock_file.write_text(json.dumps(clock))
    if train_only:
        return

    grid = Grid(data, Evaluation(features="classifier", steps=STEPS), DEVICE)
    for budget, seconds in json.loads(clock_file.read_text()).items():
        model = ss.load(out / budget)

        def ours(sampler, model=model):
            sweep = cfg_sweep(model, Evaluation(steps=STEPS, sampler=sampler))
            return replace(sweep, method={"name": sampler})

        figures = best(grid, ours, ["multistep", "sde"], n, out / f"grid-{budget}")
        print(f"scoresteer, {budget} s of training, {seconds:.1f} s in all: {figures}", flush=True)
    peer, network = torch.load(peer_file), peer_network().eval()
    network.load_state_dict(peer["weights"])
    figures = best(
        grid,
        lambda name: peer_sweep(network, peer["bf16"], ours("sde"), name),
        PEER_SAMPLERS,
        n,
        out / "grid-peer",
    )
    print(f"diffusers, {peer['seconds']} s of training, {peer['images']:,} images: {figures}")


if __name__ == "__main__":
    typer.run(main)
