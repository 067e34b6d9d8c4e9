"""A way of generating with the scale left open: what `sample` runs and the grid varies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, networks_in
from scoresteer.diffusion.sampling import sample
from scoresteer.diffusion.schedules import Schedule
from scoresteer.diffusion.solvers import Solver
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.cfg import CFG
from scoresteer.steering.cfg import METHOD as CFG_METHOD
from scoresteer.steering.method import Generate
from scoresteer.steering.population import Result


@dataclass(frozen=True)
class Sweep:
    """A model under one guidance method, ready to generate at any scale."""

    model: Denoiser
    """It decodes the samples, and a hash of its weights is recorded with each result."""
    generate: Generate
    conditions: tuple[str, ...]
    """The fields of the condition that `generate` takes, such as ("label",)."""
    classes: Sequence[str]
    """The names of its labels."""
    method: dict[str, object]
    """The method's name, and every option or other network that changes the samples."""
    convention: str
    """What the scale means."""
    only: float | None = None
    """The one scale worth trying, if the model cannot be guided."""
    usual: float = 1.0
    """The scale to use until a grid has found the best."""
    results: Sequence[Result] = ()
    """What `generate` has learned so far, for methods that estimate Z."""
    reusable: bool = False
    """Whether `model` and `method` tell all that decides the samples, so that stored figures may be kept.

    Code that is given in Python can change unseen.
    """
    has_interval: bool = True
    """Whether guidance can be limited to an interval of noise levels."""
    neutral_scale: float | None = None
    """The scale at which an interval changes nothing."""


def guided_by(
    guide: Callable[[float], Denoiser],
    settings: Sampling,
    solver: Callable[[Schedule], Solver] | None = None,
) -> Generate:
    """Return plain sampling from the denoiser `guide(scale)`, by `solver` or else the settings' sampler."""

    def generate(scale: float, index: Tensor, condition: Condition) -> Tensor:
        sampler = solver or settings.sampler
        return sample(
            guide(scale), index, condition, settings.steps, settings.seed, sampler, settings.batch_size
        )

    return generate


def cfg_sweep(model: Denoiser, settings: Sampling) -> Sweep:
    """Return classifier-free guidance of the model, which is what most tasks give as their own guidance."""
    networks = networks_in(model)
    # A model that is already guided, as one in memory may be, is not guided again by default.
    usual = networks[0].usual_scale if networks and not model.is_guided else 1.0
    return Sweep(
        model=model,
        generate=guided_by(lambda scale: CFG(model, scale, settings.interval), settings),
        conditions=model.conditions,
        classes=model.classes,
        method={"name": CFG_METHOD.name, "interval": settings.interval},
        convention=CFG_METHOD.convention,
        only=None if model.conditions else 1.0,
        usual=usual,
        has_interval=CFG_METHOD.has_interval,
        neutral_scale=CFG_METHOD.neutral_scale,
    )
