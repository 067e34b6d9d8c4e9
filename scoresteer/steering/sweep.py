"""A way of generating with one strength left open: what `sample` runs and the grid varies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, NetworkDenoiser
from scoresteer.diffusion.sampling import sample
from scoresteer.records.result import CFG_CONVENTION
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.cfg import CFG
from scoresteer.steering.population import Result

Generate = Callable[[float, Tensor, Condition], Tensor]  # (strength, sample indices, condition) -> samples


@dataclass(frozen=True)
class Sweep:
    model: Denoiser  # decodes the samples; its weights are recorded with each result
    generate: Generate
    conditions: tuple[str, ...]  # the fields of the condition that `generate` wants, such as ("label",)
    classes: Sequence[str]  # the names of its labels
    method: dict[str, Any]  # the name, and every option or other network that changes the samples
    convention: str  # what the strength means
    only: float | None = None  # the one strength worth trying, if it has no effect
    usual: float = 1.0  # the strength to use until a grid has found the best
    results: Sequence[Result] = ()  # what `generate` has learned so far, for methods that estimate Z
    # Whether `model` and `method` tell all that decides the samples, so that stored figures may stand in for
    # new ones. Code that is made up in Python can change unseen.
    reusable: bool = False


def guided_by(guide: Callable[[float], Denoiser], settings: Sampling, solver: Any = None) -> Generate:
    """Plain sampling from the denoiser that `guide` makes for each strength."""
    return lambda strength, index, condition: sample(
        guide(strength),
        index,
        condition,
        settings.steps,
        settings.seed,
        solver or settings.sampler,
        settings.batch_size,
    )


def cfg_sweep(model: Denoiser, settings: Sampling) -> Sweep:
    """Classifier-free guidance, over its scale."""
    generate = guided_by(lambda scale: CFG(model, scale, settings.interval), settings)
    method = {"name": "cfg", "interval": settings.interval}
    only = None if model.conditions else 1.0
    usual = next((part.usual_scale for part in model.modules() if isinstance(part, NetworkDenoiser)), 1.0)
    return Sweep(model, generate, model.conditions, model.classes, method, CFG_CONVENTION, only, usual)
