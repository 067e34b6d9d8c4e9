"""`ss.load`."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser, NetworkDenoiser
from scoresteer.diffusion.sampling import Request, sample
from scoresteer.models.loading import Opened, as_denoiser, open_model
from scoresteer.networks.hardware import default_device
from scoresteer.steering.cfg import CFG
from scoresteer.steering.internal import internally_guided


@dataclass(frozen=True)
class BestSettings:
    """The settings of the best evaluated cell, which `scoresteer sample` takes by default."""

    scale: float
    strength: float
    steps: int
    sampler: str
    interval: tuple[float, float] | None
    ema: float | None
    internal_scale: float = 1.0


class AtBest(CFG):
    """A model under CFG at its best `settings`, with that EMA, adapter strength and internal guidance."""

    def __init__(self, base: Denoiser, settings: BestSettings) -> None:
        super().__init__(base, settings.scale, settings.interval)
        self.settings = settings

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        with internally_guided(self.base, self.settings.internal_scale):
            return super().forward(x, t, condition)

    def sample(self, n: int | Tensor, condition: Request = None, seed: int = 0) -> Tensor:
        """Return `ss.sample` of this model, with the best sampler and number of steps."""
        return sample(self, n, condition, self.settings.steps, seed, self.settings.sampler)


def load(
    name: str | os.PathLike[str],
    step: int | None = None,
    device: str | torch.device | None = None,
    ema: float | None = None,
    best: bool = False,
) -> nn.Module:
    """Return a frozen model with its EMA weights: a `Denoiser`, or the guide that a run trained.

    Args:
        name: A run, a checkpoint, an export, a diffusers folder or a hub id.
        step: A run's checkpoint. By default it is the newest that shows no reward hacking.
        device: By default a GPU if there is one.
        ema: The length of the EMA. By default it is the config's `ema.length`.
        best: Return the model under CFG at the best settings that have been evaluated, as an `AtBest`.
    """
    name = os.fspath(name)
    opened = open_model(name, step, default_device(device), ema)
    if isinstance(opened.model, NetworkDenoiser):  # so that `ss.save` can name the base of an adapter
        is_run = opened.run is not None and Path(name).expanduser().is_dir()
        path = Path(name).expanduser()
        opened.model.source = str(path.absolute()) if path.exists() else name, opened.step if is_run else None
    return _at_best(opened, name, ema) if best else opened.model


def _at_best(opened: Opened, name: str, ema: float | None) -> AtBest:
    as_denoiser(opened.model, name)
    evaluation = opened.evaluation
    sweep = opened.sweep(evaluation)
    cell = opened.winner(sweep, {"ema": ema} if ema else {})
    settings = BestSettings(
        scale=cell.get("scale", sweep.usual),
        strength=cell.get("strength", 1.0),
        steps=cell.get("steps", evaluation.steps),
        sampler=evaluation.sampler,
        interval=cell.get("interval", evaluation.interval),
        ema=ema or cell.get("ema") or opened.default_ema,
        internal_scale=cell.get("internal_scale", 1.0),
    )
    model = as_denoiser(opened.at(None if ema else cell.get("ema")).model, name)
    if adapted := adapted_in(model):
        adapted.strength = settings.strength
    return AtBest(model, settings)
