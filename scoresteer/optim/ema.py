"""The moving averages of the weights."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.networks.weights import collect, copy_into, trained_state
from scoresteer.settings.evaluation import no_such_average


def exponent(length: float) -> float:
    """The gamma whose profile t^gamma has this relative width: length^2 = (g + 1) / ((g + 2)^2 (g + 3))."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


def stride(step: int) -> int:
    """Steps between updates of the other averages: a power of two, at most 16 and 1/64 of the run so far."""
    return min(16, 1 << (step >> 7).bit_length())


class Average:
    """Float32 power-function averages of the trainable parameters (Karras et al., 2024).

    From step s to step t the decay is (s / t)^(gamma + 1). It starts at 0, so an average warms up by itself,
    and it needs no budget, so one setting suits short runs, long runs and runs that are extended. The main
    average takes in every step. The `others`, kept for evaluation to choose from, take in one per `stride`.
    """

    def __init__(self, model: nn.Module, length: float, others: Sequence[float] = ()) -> None:
        self.live, self.length = model, length
        self.gammas = {each: exponent(each) for each in (length, *others)}
        self.kept: dict[float, dict[str, Tensor]] = {each: {} for each in self.gammas}
        # The model's structure before it is sharded or compiled. It shares the frozen weights only.
        hollow = {id(p): nn.Parameter(p.to("meta")) if p.requires_grad else p for p in model.parameters()}
        self.template = copy.deepcopy(model, hollow)

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.kept[self.length]

    def start(self) -> None:
        """Lay the averages out like the live parameters, keeping any values that they already have."""
        live = {name: p for name, p in self.live.named_parameters() if p.requires_grad}
        self.sources: list[Tensor] = list(live.values())
        for length, known in self.kept.items():
            self.kept[length] = {name: p.detach().to(torch.float32, copy=True) for name, p in live.items()}
            if known:
                copy_into(self.kept[length], {name: ranks.whole(known[name]) for name in live})

    @torch.no_grad()
    def update(self, step: int) -> None:
        sources = [p if p.dtype == torch.float32 else p.float() for p in self.sources]
        for length, weights in self.kept.items():
            gap = 1 if length == self.length else stride(step - 1)
            if step % gap == 0:
                decay = (1 - gap / step) ** (self.gammas[length] + 1)
                torch._foreach_lerp_(list(weights.values()), sources, 1 - decay)

    def state(self, length: float | None = None) -> dict[str, Tensor]:
        """The model's trained state, with averaged parameters. Buffers are taken as they are."""
        if length is not None and length not in self.kept:
            raise no_such_average(length, self.kept)
        return trained_state(self.live) | self.kept[length or self.length]

    def save(self) -> dict[str, Any]:
        """A checkpoint's `ema` and `averages`, on rank 0. Every rank must call it."""
        others = {length: collect(self.state(length)) for length in self.kept if length != self.length}
        return {"ema": collect(self.state()), "averages": others}

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Take up what `save` gave. A length that it lacks goes on from the main average."""
        started = bool(self.weights)
        saved = checkpoint.get("averages", {})
        self.kept = {length: saved.get(length, checkpoint["ema"]) for length in self.kept}
        if started:
            self.start()

    def model(self, length: float | None = None) -> nn.Module:
        """A separate, unsharded model with the averaged weights. Every rank must call it."""
        state = {name: ranks.whole(value.detach()).clone() for name, value in self.state(length).items()}
        filled = {
            id(p): nn.Parameter(state[name], requires_grad=False) if name in state else p
            for name, p in self.template.named_parameters()
        }
        buffers = {id(b): state[name] for name, b in self.template.named_buffers() if name in state}
        return copy.deepcopy(self.template, filled | buffers)
