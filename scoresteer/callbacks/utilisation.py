"""Model FLOPs utilisation (Chowdhery et al., 2022): useful arithmetic per second, over the peak."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from scoresteer.diffusion.conditions import take
from scoresteer.diffusion.randomness import Randomness
from scoresteer.lightning_modules.dsm import ConditionalDSM
from scoresteer.lightning_modules.objective import unpack

# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts. Lightning's own table
# gives the H200 its figure for sparse matrices, and takes an L40S for an L4.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250}
PEAKS |= {"A100": 312, "L40S": 362, "RTX A6000": 155, "RTX 4090": 165}


def chip(device: torch.device) -> str | None:
    """The accelerator's name. A CPU has none, and its utilisation is not logged."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Keep the objective's own layers from updating their statistics for a while."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def flops_per_sample(module: ConditionalDSM, batch: Any) -> int:
    """Of the products in one forward and backward pass. Every rank must call it.

    They are counted on one sample, in a copy that is neither compiled, sharded nor checkpointed: training is
    left undisturbed, and recomputation does not count as useful work.
    """
    from torch.utils.flop_counter import FlopCounterMode

    model = module.averaged()
    x, condition, _ = unpack(batch)
    trained = [p.requires_grad_() for name, p in model.named_parameters() if name in module.average.weights]
    rows = torch.arange(1, device=x.device)
    with _evaluating(module), FlopCounterMode(display=False) as counter:
        values, _ = module.losses(model, x[rows], take(condition, rows), Randomness.of(0, rows))
        values["loss"].sum().backward(inputs=trained)
    return counter.get_total_flops()


def utilisation(name: str, flops_per_second: float) -> dict[str, float]:
    """One device's TFLOP/s, and its share of the peak if the chip is a known one."""
    peak = next((peak for known, peak in PEAKS.items() if known in name), None)
    tflops = flops_per_second / 1e12
    return {"speed/tflops": tflops} | ({"speed/mfu": tflops / peak} if peak else {})
