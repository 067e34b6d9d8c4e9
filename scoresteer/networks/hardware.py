"""What this machine is fast at."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from scoresteer.diffusion.denoiser import networks_in
from scoresteer.errors import UserError
from scoresteer.settings.training import Execution

# glibc's numbers for the parameters of `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 natively. SCORESTEER_BF16=1 or 0 forces the answer."""
    forced = os.environ.get("SCORESTEER_BF16", "")
    if forced not in ("", "0", "1"):
        raise UserError(f"SCORESTEER_BF16 is {forced!r}. Set it to 1 or 0, or unset it.")
    if forced:
        return forced == "1"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def default_device(device: str | torch.device | None = None) -> torch.device:
    """Return the given device, or else this process's GPU if there is one."""
    if device is not None:
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. It would hand them back, and fault each page in at the next step.

    This lasts for the process, so only the commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return Lightning's name for the precision. `auto` is the fastest one that needs no loss scaling."""
    if precision != "auto":
        return precision
    return "bf16-mixed" if has_bfloat16(device) else "32-true"  # emulated, it is several times slower


def reduced_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """Return bfloat16 if the precision asks for it. float16 is safe only under the Trainer's loss scaler."""
    return torch.bfloat16 if resolve_precision(precision, device).startswith("bf16") else None


def set_autocast(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Run the model's networks in this dtype from now on. With None, the caller's precision holds."""
    for network in networks_in(model):
        network.autocast = dtype


def encoder_autocast(device: torch.device, reduced: bool) -> AbstractContextManager[object]:
    """Return the context in which a frozen encoder runs. On a CPU the caller's precision holds.

    On a GPU it is bfloat16 if `reduced` and the GPU has it, and else float32: T5 and VAEs overflow float16.
    """
    if device.type == "cpu":
        return nullcontext()
    if reduced and has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return torch.autocast(device.type, enabled=False)


def prepare_for_sampling(
    model: nn.Module, precision: str, device: torch.device, execution: Execution | None = None
) -> None:
    """Freeze the model on `device`, with its networks in bfloat16 if the precision asks for that.

    A model whose `execution` forbids compiling is not compiled for sampling either.
    """
    model.to(device).eval().requires_grad_(False)
    set_autocast(model, reduced_dtype(precision, device))
    if execution:
        for network in networks_in(model):
            network.may_compile = execution.compile is not False


@contextmanager
def in_float32(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn off the caller's autocast and the model's own inside the block."""
    before = {network: network.autocast for network in networks_in(model)}
    set_autocast(model, None)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for network, dtype in before.items():
            network.autocast = dtype
