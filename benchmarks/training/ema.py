"""What the extra EMAs add to a step of the demo's model, beside its forward and backward pass."""

import time

import torch

import scoresteer as ss
from benchmarks.common import demo_run, report
from scoresteer.networks.hardware import keep_freed_memory
from scoresteer.optim.ema import EMA
from scoresteer.settings import training

BATCH = 32  # the demo's
PERIODS = {"steps 1 to 128": range(1, 129), "after step 1,024": range(1025, 1537)}


def main():
    keep_freed_memory()  # as the commands do
    model = ss.load(demo_run()).requires_grad_(True)
    x = torch.randn(BATCH, *model.shape, device=model.device)
    t = torch.full((BATCH,), 0.5, device=model.device)
    settings = training.EMA()
    one = EMA(model, settings.length)
    several = EMA(model, settings.length, settings.others)
    one.start()
    several.start()

    def forward_and_backward(step):
        model(x, t).square().mean().backward()

    def seconds_each(work, steps):
        start = time.perf_counter()
        for step in steps:
            work(step)
        next(model.parameters()).sum().item()  # waits for the device
        return (time.perf_counter() - start) / len(steps)

    for name, steps in PERIODS.items():
        percentages = []
        for _ in range(5):
            extra = seconds_each(several.update, steps) - seconds_each(one.update, steps)
            percentages.append(100 * extra / seconds_each(forward_and_backward, range(3)))
        report(f"extra EMAs, {name}", percentages, "%")


if __name__ == "__main__":
    main()
