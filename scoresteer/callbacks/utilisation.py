"""Model FLOPs utilisation (Chowdhery et al., 2022): useful arithmetic per second, over the peak."""

import torch

from scoresteer.callbacks.rehearsal import Rehearsal
from scoresteer.lightning_modules.objective import Objective

# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts. Lightning's own table
# gives the H200 its figure for sparse matrices, and takes an L40S for an L4.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX A6000": 155,
    "RTX 4090": 165,
}


def chip(device: torch.device) -> str | None:
    """Return the accelerator's name. A CPU has none, and its utilisation is not logged."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def flops_per_sample(module: Objective, batch: object) -> int:
    """Return the FLOPs of the products in one forward and backward pass.

    They are counted in a rehearsal: training is left undisturbed, and recomputation is no useful work.
    """
    from torch.utils.flop_counter import FlopCounterMode

    rehearsal = Rehearsal(module)
    with FlopCounterMode(display=False) as counter:
        rehearsal.run(batch, 1)
    return counter.get_total_flops()


def utilisation(name: str, flops_per_second: float) -> dict[str, float]:
    """Return one device's TFLOP/s, and its share of the peak if the chip is a known one."""
    peak = next((peak for known, peak in PEAKS.items() if known in name), None)
    figures = {"speed/tflops": flops_per_second / 1e12}
    if peak:
        figures["speed/mfu"] = figures["speed/tflops"] / peak
    return figures
