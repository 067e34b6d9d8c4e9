"""Check the GPU path against the CPU's results, then time it beside diffusers' DiT and U-Net.

    python -m benchmarks.training.gpu

It needs one GPU and diffusers, and no download. `--device cpu` rehearses every line of it at toy sizes. The
exit status is 1 if a check fails.
"""

import copy
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import typer

import scoresteer as ss
from benchmarks.common import QUIET, report, scoresteer
from scoresteer.callbacks.utilisation import chip, flops_per_sample, utilisation
from scoresteer.diffusion import Randomness
from scoresteer.diffusion.solvers import SOLVERS
from scoresteer.evaluation.features import full_precision
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.models.loading import build_model, open_task
from scoresteer.networks.hardware import resolve_precision
from scoresteer.optim.muon import orthogonalise
from scoresteer.optim.sharding import arrange
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature
from scoresteer.settings.training import Execution

CLASSES = 1000
WARMUP = 8
WINDOWS = 5
SMALL = {
    "transformer": {"width": 64, "depth": 2, "heads": 2, "patch": 4, "local": True, "skip": True},
    "unet": {"widths": [32], "blocks": 1, "attention": []},
}


def model_of(architecture, shape):
    signature = Signature(shape=shape, classes=[str(k) for k in range(CLASSES)], conditions=["label"])
    return build_model(open_task(Config(model=architecture)), signature)


def batch_of(size, shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size, *shape, generator=generator)
    return x, torch.randint(CLASSES, (size,), generator=generator)


@contextmanager
def no_waiting(device):
    """Anything that makes the host wait for the GPU raises."""
    mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    mode("error")
    try:
        yield
    finally:
        mode("default")


def gradient(model, device, fast=False):
    """Return the flat gradient of one batch's loss: in fp32, or if `fast`, in bf16 and compiled."""
    model = copy.deepcopy(model).to(device)
    x, labels = (v.to(device) for v in batch_of(4, model.shape))
    arrange(model, Execution(compile=fast), device, None)
    module = ss.ConditionalDSM(model)
    randomness = Randomness.of(0, torch.arange(4, device=device))
    for guard in (nullcontext(), no_waiting(device)):  # the first pass compiles
        model.zero_grad()
        with guard, full_precision(device), torch.enable_grad():
            with torch.autocast(device.type, torch.bfloat16, enabled=fast):
                loss = module.losses(model, x, labels, randomness)[0]["loss"].mean()
            loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def samples(model, device):
    guided = ss.steering.CFG(copy.deepcopy(model).to(device), 2.0)
    with full_precision(device):
        return torch.cat([ss.sample(guided, 2, 3, steps=4, sampler=name) for name in SOLVERS])


def comparisons():
    """Yield (name, a function of a device, the CPU's reference if it is another, the error allowed)."""
    yield "noise", lambda device: Randomness.of(0, torch.arange(64, device=device)).normal([99]), None, 1e-5
    matrices = batch_of(3, (64, 256))[0]
    yield "Muon", lambda device: orthogonalise(matrices.to(device)).float(), None, 0.05
    for backbone in SMALL:
        model = model_of({"backbone": backbone, **SMALL}, (3, 8, 8))
        for parameter in model.parameters():  # wake the layers that start at zero
            parameter.data += 0.03 * torch.randn_like(parameter)

        def exact(device, model=model):
            return gradient(model, device)

        yield f"{backbone}: fp32 gradient", exact, None, 1e-3
        yield f"{backbone}: compiled bf16 gradient", lambda d, m=model: gradient(m, d, True), exact, 0.05
        yield f"{backbone}: guided samples", lambda device, m=model: samples(m, device), None, 1e-3


def curve(stops, *job):
    """Return the demo's losses through the real command, which ends with a grid at each of the `stops`."""
    job += ("optimizer={lr: 1e-3, warmup: 0, decay: 0}", "evaluation={n: 50, scales: [1, 2], steps: 4}")
    with tempfile.TemporaryDirectory() as out:
        for steps in stops:
            scoresteer(
                "demo", "--out", out, f"trainer.max_steps={steps}", "trainer.log_every_n_steps=5", *job
            )
        return torch.tensor([row["train/loss"] for row in Run(out).history() if "train/loss" in row])


def agrees(name, compute, compute_reference, limit):
    try:
        found = compute()
        wanted = compute_reference()
        error = ((found.cpu() - wanted).norm() / wanted.norm()).item()
    except Exception:  # so that one fault does not hide the others
        traceback.print_exc()
        error = torch.nan
    print(f"{'ok  ' if error <= limit else 'FAIL'} {name}: relative error {error:.1e}, limit {limit:g}")
    return error <= limit


class Clock(pl.Callback):
    """Images per second in each window of steps, after the warm-up."""

    def __init__(self, device, batch, window):
        self.device = device
        self.images = batch * window
        self.window = window
        self.step = 0
        self.marks = []
        self.steps = WARMUP + WINDOWS * window

    def on_train_batch_end(self, *_):
        self.step += 1
        if self.step >= WARMUP and (self.step - WARMUP) % self.window == 0:
            torch.get_device_module(self.device).synchronize()
            self.marks.append(time.perf_counter())

    def rates(self):
        return self.images / torch.tensor(self.marks, dtype=torch.float64).diff()


def ours(model, batch, clock):
    """The default step under Lightning: Muon, EMAs, logging, and on a GPU bf16 and compilation."""
    module = ss.ConditionalDSM(model)
    device = clock.device
    precision = resolve_precision("auto", device)
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1,
        precision=precision,
        max_steps=clock.steps,
        callbacks=[clock],
        benchmark=True,
        limit_val_batches=0,
        **QUIET,
    )
    trainer.fit(module, (batch for _ in range(clock.steps)))
    return clock.rates(), flops_per_sample(module.to(device), batch)


def theirs(network, batch, clock):
    """diffusers' network in a bare loop: eager bf16, fused AdamW and clipping, with no EMA or log."""
    device = clock.device
    x, labels = batch
    network = network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    for _ in range(clock.steps):
        t = torch.rand(len(x), device=device)
        noise = torch.randn_like(x)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            output = network(x.lerp(noise, t[:, None, None, None]), 1000 * t, class_labels=labels).sample
        F.mse_loss(output.float(), noise - x).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_train_batch_end()
    return clock.rates()


def races(real):
    """Yield (name, sample shape, our architecture, the peer's network of the same widths and depth)."""
    import diffusers

    heads = depth = 12 if real else 1
    size = {"width": 64 * heads, "depth": depth, "heads": heads, "patch": 2}
    dit = diffusers.DiTTransformer2DModel(heads, 64, 4, num_layers=depth, sample_size=32)
    yield "DiT-B/2", (4, 32, 32), {"transformer": size}, dit

    size = build_config(read_keys("cifar10", ["data.path=-"])).model.unet.model_dump() | {"dropout": 0}
    if not real:
        size |= {"widths": (32, 32), "blocks": 1}
    kinds = ["Attn" if level in size["attention"] else "" for level in range(len(size["widths"]))]
    unet = diffusers.UNet2DModel(
        32,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        block_out_channels=size["widths"],
        layers_per_block=size["blocks"],
        attention_head_dim=min(64, *size["widths"]),
        resnet_time_scale_shift="scale_shift",
        num_class_embeds=CLASSES + 1,
    )
    yield "CIFAR-10 U-Net", (3, 32, 32), {"backbone": "unet", "unet": size}, unet


def all_checks_pass(device):
    cpu = torch.device("cpu")
    passed = []
    for title, run, reference, limit in comparisons():
        passed.append(agrees(title, partial(run, device), partial(reference or run, cpu), limit))
    wanted = curve([20], "trainer={accelerator: cpu, precision: 32-true}")
    for count in [1, 2] if torch.cuda.device_count() > 1 else [1]:
        resumed = partial(curve, [10, 20], f"trainer={{accelerator: {device.type}, devices: {count}}}")
        passed.append(
            agrees(f"train, resume and evaluate on {count} device(s)", resumed, lambda: wanted, 0.02)
        )
    return all(passed)


def report_speeds(device, name):
    real = device.type == "cuda"
    size = 256 if real else 2
    window = 10 if real else 1
    for title, shape, architecture, peer in races(real):
        model = model_of(architecture, shape)
        batch = [part.to(device) for part in batch_of(size, shape)]
        millions = [round(sum(p.numel() for p in side.parameters()) / 1e6) for side in (model, peer)]
        rates, flops = ours(model, batch, Clock(device, size, window))
        ratios = rates / theirs(peer, batch, Clock(device, size, window))
        rate = rates.median().item()
        used = {key: round(value, 3) for key, value in utilisation(name, flops * rate).items()}
        details = {"images/s": round(rate), "million weights, ours and theirs": millions}
        report(f"{title} against diffusers, on {name}", ratios.tolist(), **details, **used)


def main(device: str = "cuda", check: bool = True, speed: bool = True):
    target = torch.device(device)
    if target.type == "cuda" and not torch.cuda.is_available():
        sys.exit("This machine has no GPU. `--device cpu` rehearses the script.")
    name = chip(target) or "CPU (a rehearsal: its speeds mean nothing)"
    print(name, "torch", torch.__version__)
    passed = all_checks_pass(target) if check else True
    if speed:
        report_speeds(target, name)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
