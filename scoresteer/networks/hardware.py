"""What this machine is fast at."""

import ctypes
import platform

import torch
from torch import nn

from scoresteer.diffusion.denoiser import NetworkDenoiser


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else None


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. It would hand them back, and fault each page in at the next step.

    This lasts for the process, so only the commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def resolve_precision(precision: str, device: torch.device) -> str:
    """Lightning's name for the precision. `auto` is the fastest one that needs no loss scaling."""
    if precision != "auto":
        return precision
    return "bf16-mixed" if fast_dtype(device) else "32-true"


def prepare_for_sampling(model: nn.Module, precision: str, device: torch.device) -> None:
    """Freeze the model on `device`, with its networks in bfloat16 if the precision asks for that."""
    model.to(device).eval().requires_grad_(False)
    dtype = torch.bfloat16 if resolve_precision(precision, device).startswith("bf16") else None
    for module in model.modules():
        if isinstance(module, NetworkDenoiser):
            module.autocast = dtype
