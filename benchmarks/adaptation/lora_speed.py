"""LoRA training on google/ddpm-cifar10-32, beside a plain diffusers and peft loop: images/s and peak memory.

Both sides adapt the same layers at rank 16, in float32, each in a process of its own. The plain loop takes
its batches from memory; ours streams the bundled shards and keeps EMAs.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from itertools import pairwise

import torch

from benchmarks.common import QUIET, report

BASE = "google/ddpm-cifar10-32"
WARMUP = 2


def ours(batch, steps, layers):
    """Return the time at which each step ended, and the layers that we adapt."""
    import pytorch_lightning as pl

    import scoresteer as ss
    from scoresteer.models.data import open_data
    from scoresteer.networks.hardware import keep_freed_memory
    from scoresteer.settings.data import BUNDLED, Data

    keep_freed_memory()  # as `scoresteer train` does
    base = ss.load(BASE)
    lora = ss.adapters.LoRA(base)
    module = ss.Adaptation(ss.adapters.Adapted(base, lora), optimizer={"name": "adamw"})
    ends = []
    clock = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: ends.append(time.perf_counter()))
    data = open_data(Data(path=BUNDLED, batch_size=batch, size=32, channels=3, conditions=[]))
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=[clock], **QUIET)
    trainer.fit(module, data)
    return ends, lora.layers


def theirs(batch, steps, layers):
    """Return the same of the plain loop, on the given layers."""
    import diffusers
    import peft

    unet = diffusers.UNet2DModel.from_pretrained(BASE).requires_grad_(False)
    scheduler = diffusers.DDPMScheduler.from_pretrained(BASE)
    unet = peft.get_peft_model(unet, peft.LoraConfig(r=16, lora_alpha=16, target_modules=layers)).train()
    weights = [p for p in unet.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    ends = []
    for clean in torch.rand(steps, batch, 3, 32, 32) * 2 - 1:
        noise = torch.randn_like(clean)
        t = torch.randint(1000, (batch,))
        torch.nn.functional.mse_loss(unet(scheduler.add_noise(clean, noise, t), t).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends, layers


def measure(arguments):
    side = {"ours": ours, "theirs": theirs}[arguments.side]
    ends, layers = side(arguments.batch, WARMUP + arguments.steps, arguments.layers)
    seconds = statistics.median(b - a for a, b in pairwise(ends[WARMUP - 1 :]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"rate": arguments.batch / seconds, "peak": peak, "layers": layers}))


def compare(repeats):
    results = {"ours": [], "theirs": []}
    layers = []  # ours runs first, and names them
    for _ in range(repeats):
        for side in results:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                *sys.argv[1:],
                "--side",
                side,
                "--layers",
                *layers,
            ]
            result = json.loads(subprocess.check_output(command).splitlines()[-1])
            results[side].append(result)
            layers = result["layers"]
            print(f"{side}: {result['rate']:.2f} images/s, peak {result['peak']:.0f} MB", flush=True)
    for name, key in {"LoRA images/s": "rate", "LoRA peak memory": "peak"}.items():
        ratios = [a[key] / b[key] for a, b in zip(*results.values(), strict=True)]
        report(f"{name} over diffusers + peft", ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--layers", nargs="*", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure(arguments)
    else:
        compare(arguments.repeats)


if __name__ == "__main__":
    main()
