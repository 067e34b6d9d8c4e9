"""The moving average of the weights."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.networks.weights import copy_into, trained_state


def exponent(length: float) -> float:
    """The gamma whose profile t^gamma has this relative width: length^2 = (g + 1) / ((g + 2)^2 (g + 3))."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


class Average:
    """A float32 power-function average of the trainable parameters (Karras et al., 2024).

    The decay at step t is (1 - 1/t)^(gamma + 1). It starts at 0, so the average warms up by itself, and it
    needs no budget, so one setting suits short runs, long runs and runs that are extended.
    """

    def __init__(self, model: nn.Module, length: float) -> None:
        self.live, self.gamma = model, exponent(length)
        self.weights: dict[str, Tensor] = {}
        # The model's structure before it is sharded or compiled. It shares the frozen weights only.
        hollow = {id(p): nn.Parameter(p.to("meta")) if p.requires_grad else p for p in model.parameters()}
        self.template = copy.deepcopy(model, hollow)

    def start(self) -> None:
        """Lay the average out like the live parameters, keeping any values that it already has."""
        known, live = self.weights, {n: p for n, p in self.live.named_parameters() if p.requires_grad}
        self.weights = {name: p.detach().to(torch.float32, copy=True) for name, p in live.items()}
        self.sources: list[Tensor] = list(live.values())
        if known:
            copy_into(self.weights, {name: ranks.whole(known[name]) for name in live})

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = (1 - 1 / step) ** (self.gamma + 1)
        torch._foreach_lerp_(list(self.weights.values()), [p.float() for p in self.sources], 1 - decay)

    def state(self) -> dict[str, Tensor]:
        """The model's trained state, with averaged parameters. Buffers are taken as they are."""
        return trained_state(self.live) | self.weights

    def model(self) -> nn.Module:
        """A separate, unsharded model with the averaged weights. Every rank must call it."""
        state = {name: ranks.whole(value.detach()).clone() for name, value in self.state().items()}
        filled = {
            id(p): nn.Parameter(state[name], requires_grad=False) if name in state else p
            for name, p in self.template.named_parameters()
        }
        buffers = {id(b): state[name] for name, b in self.template.named_buffers() if name in state}
        return copy.deepcopy(self.template, filled | buffers)
