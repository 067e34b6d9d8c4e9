"""Small pieces of training and sampling on a device, against the same in float32 on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import sample
from scoresteer.diffusion.solvers import SOLVERS
from scoresteer.evaluation.features import full_precision
from scoresteer.lightning_modules.dsm import ConditionalDSM
from scoresteer.models.loading import CPU, build_model, open_task
from scoresteer.networks.hardware import reduced_dtype
from scoresteer.optim.muon import orthogonalise
from scoresteer.optim.sharding import arrange
from scoresteer.records.diagnosis import Outcome, fault, note, ok
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature
from scoresteer.settings.training import Execution
from scoresteer.steering.cfg import CFG

BATCH = 4
SIGNATURE = Signature(shape=(3, 8, 8), classes=tuple("abcd"), conditions=("label",))
BACKBONES = {
    "transformer": {"width": 64, "depth": 1, "heads": 2, "patch": 2},
    "unet": {"widths": [32], "blocks": 1, "attention": []},
}
# The relative errors allowed: several times what rounding gives, and far below what a wrong kernel does.
FLOAT32 = 2e-3
BFLOAT16 = 0.1


class Comparison(NamedTuple):
    name: str
    compute: Callable[[torch.device, torch.dtype | None], Sequence[Tensor]]  # None means float32
    reduced: bool  # whether the device computes it in bfloat16, where it has that


def _normal(device: torch.device, *shape: int) -> Tensor:
    return Randomness.of(0, torch.arange(BATCH, device=device)).normal(shape)


def _model(backbone: str, device: torch.device) -> Denoiser:
    """Return a small model, always the same, in which no layer is zero as some are before training."""
    config = Config.given({"model": {"backbone": backbone, backbone: BACKBONES[backbone]}})
    model = cast("Denoiser", build_model(open_task(config), SIGNATURE))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return model.to(device).eval()


def _noise(device: torch.device, dtype: torch.dtype | None) -> Sequence[Tensor]:
    return [_normal(device, 4096)]


def _muon(device: torch.device, dtype: torch.dtype | None) -> Sequence[Tensor]:
    return [orthogonalise(_normal(CPU, 64, 256).to(device), dtype)]


def _gradient(
    backbone: str, device: torch.device, dtype: torch.dtype | None, compiled: bool = False
) -> Sequence[Tensor]:
    """Return each parameter's gradient of one batch's loss."""
    model = _model(backbone, device)
    arrange(model, Execution(compile=compiled), device, None)
    x = _normal(CPU, *model.shape).to(device)
    rows = torch.arange(BATCH, device=device)
    with torch.enable_grad():
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype is not None):
            denoising = ConditionalDSM(model).denoise(model, x, rows, Randomness.of(1, rows))
        return torch.autograd.grad(denoising.loss.mean(), list(model.parameters()))


def _samples(device: torch.device, dtype: torch.dtype | None) -> Sequence[Tensor]:
    guided = CFG(_model("transformer", device), 2.0)
    return [sample(guided, 2, 1, steps=3, sampler=name) for name in SOLVERS]


COMPARISONS = [
    Comparison("noise", _noise, reduced=False),
    Comparison("Muon", _muon, reduced=True),
    Comparison("transformer gradients", partial(_gradient, "transformer"), reduced=False),
    Comparison("U-Net gradients", partial(_gradient, "unet"), reduced=False),
    Comparison("mixed-precision transformer gradients", partial(_gradient, "transformer"), reduced=True),
    Comparison("mixed-precision U-Net gradients", partial(_gradient, "unet"), reduced=True),
    Comparison("guided samples", _samples, reduced=False),
]


def _relative_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Return the largest |found - wanted| / |wanted| among the pairs, and 1 for a NaN or an infinity.

    Over all of them at once, the last layer's large gradient would hide an error in a block.
    """
    errors = torch.stack([(one.cpu() - other).norm() for one, other in zip(found, wanted, strict=True)])
    sizes = torch.stack([one.norm() for one in wanted])
    sizes = sizes.clamp(min=1e-3 * sizes.max())  # a gradient of zero is all rounding
    return (errors / sizes).nan_to_num(nan=1, posinf=1).max().item()


def check_arithmetic(device: torch.device) -> Outcome:
    errors = {}
    wrong = []
    for name, compute, reduced in COMPARISONS:
        dtype = reduced_dtype("auto", device) if reduced else None
        with full_precision(device):
            errors[name] = _relative_error(compute(device, dtype), compute(CPU, None))
        if errors[name] > (BFLOAT16 if dtype else FLOAT32):
            wrong.append(f"{name} by {errors[name]:.1%}")
    if wrong:
        return fault(
            f"{device} differs from the CPU: {', '.join(wrong)}.",
            "If other GPUs pass, this one is faulty: look for errors in `nvidia-smi -q`, and avoid it "
            "(--directive=--exclude=NODE). If all fail, try another release of torch or of the driver.",
            **errors,
        )
    return ok("Noise, gradients, Muon and guided samples agree with the CPU's.", **errors)


def check_compiler(device: torch.device) -> Outcome:
    """Compile a transformer's block as training does, forward and backward, and compare its gradient."""
    from torch._dynamo.utils import counters

    graphs = counters["stats"]["unique_graphs"]
    dtype = reduced_dtype("auto", device)
    with full_precision(device):
        found = _gradient("transformer", device, dtype, compiled=True)
        error = _relative_error(found, _gradient("transformer", CPU, None))
    if counters["stats"]["unique_graphs"] == graphs:
        return note(
            "torch.compile is turned off, so blocks run uncompiled and slower.",
            "Unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS.",
        )
    if error > (BFLOAT16 if dtype else FLOAT32):
        return fault(
            f"A compiled block's gradient differs from the CPU's by {error:.1%}.",
            "Set execution.compile=false, or try another release of torch.",
            error=error,
        )
    return ok(f"torch.compile built a block for {device}, and its gradient is right.", error=error)
