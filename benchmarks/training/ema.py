"""What the extra weight averages add to a step of the demo's model, beside its forward and backward."""

import time

import torch

from benchmarks.common import report
from benchmarks.evaluation.common import DEVICE, demo
from scoresteer.optim.ema import EMA
from scoresteer.settings import training

opened, _ = demo()
model, batch = opened.model.requires_grad_(True), opened.config.data.batch_size
x, t = torch.randn(batch, *model.shape, device=DEVICE), torch.full((batch,), 0.5, device=DEVICE)
one, several = EMA(model, 0.05), EMA(model, **training.EMA().model_dump())
one.start(), several.start()


def each(work, steps):
    start = time.perf_counter()
    for step in steps:
        work(step)
    next(model.parameters()).sum().item()  # waits for the device
    return (time.perf_counter() - start) / len(steps)


for name, steps in [("steps 1 to 128", range(1, 129)), ("after step 1,024", range(1025, 1537))]:
    shares = [
        (each(several.update, steps) - each(one.update, steps))
        / each(lambda _: model(x, t).square().mean().backward(), range(3))
        for _ in range(5)
    ]
    report(f"extra averages, {name}", [100 * share for share in shares], "%")
