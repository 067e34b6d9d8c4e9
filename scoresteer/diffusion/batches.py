"""How many samples to draw at a time. Sample i has its own noise, so the choice changes only the rounding."""

import math

import torch

from scoresteer.diffusion.denoiser import Denoiser

# Numbers in a batch of samples.
CPU_VALUES = 2**15  # these stay in a CPU's cache
GPU_VALUES = 2**19  # these keep a GPU busy: 128 latents of 256-pixel images
DECODED_VALUES = 2**23  # and these do if each step decodes them: 42 images of 256 pixels

SMALLEST_GPU_BATCH = 8  # for large samples, if there is room
MEMORY_SHARE = 0.7  # of what is free. The rest is for the estimate's error, and for fragmentation


def free_memory(device: torch.device) -> int:
    """Return the bytes of a CUDA device that this process can still use, with those that torch has cached."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def fitting_batch(denoiser: Denoiser) -> int:
    """Return a batch size that keeps a GPU busy within its free memory, or that stays in a CPU's cache."""
    device = denoiser.device
    if device.type == "cuda" and denoiser.memory:
        return batch_within(denoiser, free_memory(device))
    values = CPU_VALUES if device.type == "cpu" else GPU_VALUES
    return max(1, values // denoiser.footprint)


def batch_within(denoiser: Denoiser, free: int) -> int:
    """Return the batch size for a GPU with so many bytes free, for a denoiser whose `memory` is known.

    It is a power of two, so that it seldom changes with what else the GPU holds.
    """
    enough = min(GPU_VALUES // math.prod(denoiser.shape), DECODED_VALUES // denoiser.footprint)
    fitting = int(MEMORY_SHARE * free / denoiser.memory)
    size = max(1, min(fitting, max(enough, SMALLEST_GPU_BATCH)))
    return 2 ** (size.bit_length() - 1)
