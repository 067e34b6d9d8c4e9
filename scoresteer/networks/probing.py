"""Measuring a denoiser's network on a blank sample."""

from collections.abc import Mapping

import torch
from torch import Tensor

from scoresteer.diffusion.activations import Activations, measure
from scoresteer.diffusion.denoiser import NetworkDenoiser
from scoresteer.networks.modes import evaluating


def network_activations(model: NetworkDenoiser, shapes: Mapping[str, tuple[int, ...]]) -> Activations:
    """Return the activations for one sample, whose conditions other than a label have these shapes."""
    x = torch.zeros(1, *model.shape, device=model.device)
    t = x.new_full((1,), model.schedule.t_max / 2)
    condition: dict[str, Tensor] = {name: x.new_zeros(1, *shape) for name, shape in shapes.items()}
    if "label" in model.conditions:
        condition["label"] = x.new_zeros(1, dtype=torch.int64)
    with evaluating(model):
        return measure(model.network, lambda: model(x, t, condition or None))
