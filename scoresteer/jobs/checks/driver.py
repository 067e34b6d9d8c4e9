"""Whether torch can use the machine's GPUs."""

import os
from pathlib import Path

import torch

from scoresteer.networks.hardware import has_bfloat16
from scoresteer.records.diagnosis import Outcome, fault, note, ok

PCI_DEVICES = Path("/sys/bus/pci/devices")  # it lists a card even when no driver is loaded
NVIDIA = "0x10de"
DISPLAY_CONTROLLER = "0x03"  # the PCI class of GPUs, with or without a socket for a screen
OR_THE_CPU = "To train on the CPU, give --accelerator cpu here and trainer.accelerator=cpu there."


def has_card() -> bool:
    """Return whether the machine has an NVIDIA GPU, usable or not."""
    return any(
        (device / "vendor").read_text().startswith(NVIDIA)
        and (device / "class").read_text().startswith(DISPLAY_CONTROLLER)
        for device in PCI_DEVICES.glob("*")
    )


def check_cpu(chosen: bool) -> Outcome:
    """Judge a process that would train on the CPU. `chosen` says that the user asked for that."""
    if chosen:
        return ok(f"torch {torch.__version__} on the CPU, as asked.", gpus=0)
    if has_card():
        return unusable("This machine has an NVIDIA card, but torch cannot use it.")
    return note(f"There is no GPU, so torch {torch.__version__} trains on the CPU.", "", gpus=0)


def unusable(message: str) -> Outcome:
    """Return the fault of a process that should see a GPU and sees none, with the likely cause."""
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA."
        remedy = "Install a CUDA build, as pytorch.org describes."
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        cause = "CUDA_VISIBLE_DEVICES hides every GPU."
        remedy = "Unset it, or under SLURM ask for GPUs with --gpus-per-node."
    else:
        cause = _refusal()
        remedy = (
            f"See whether nvidia-smi works here, and shows a driver for CUDA {torch.version.cuda}. If not, "
            "install one, or a torch built for an older CUDA. A container needs --gpus all or --nv, and a "
            "SLURM job --gpus-per-node."
        )
    return fault(f"{message} {cause}".strip(), f"{remedy} {OR_THE_CPU}")


def _refusal() -> str:
    """Return the first sentence of CUDA's reason for not starting."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"CUDA says: {str(error).partition('. ')[0].rstrip('.')}."
    return ""


def check_gpu(device: torch.device) -> Outcome:
    """Run a kernel, which raises if the driver is too old or torch was not built for this chip."""
    torch.ones(8, device=device).sum().item()
    name = torch.cuda.get_device_name(device)
    free, total = torch.cuda.mem_get_info(device)
    figures = {"gpus": torch.cuda.device_count(), "free_gb": free / 1e9, "total_gb": total / 1e9}
    if free < total / 2:
        return note(
            f"Other processes hold over half of the memory of {device} ({name}).",
            "nvidia-smi lists them. End them, or expect to run out of memory.",
            **figures,
        )
    if not has_bfloat16(device):
        return note(
            f"{name} has no bfloat16, so it trains in float32.",
            "trainer.precision=16-mixed is faster.",
            **figures,
        )
    versions = f"torch {torch.__version__} and CUDA {torch.version.cuda}"
    return ok(f"{name} of {total / 1e9:.0f} GB, with {versions}.", **figures)
