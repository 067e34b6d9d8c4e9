"""The size of a network's activations, from which its memory and its work are estimated."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

VALUE_BYTES = 4
ALIVE_AT_ONCE = 6  # tensors as large as the largest: inputs, skips, casts and intermediate results


class Activations(NamedTuple):
    """The numbers that a network's layers put out for one sample. Both are 0 if they are not known."""

    total: int = 0
    largest: int = 0

    def memory(self, with_gradient: bool = False) -> int:
        """Return about the most bytes that a call takes. A backward pass needs all the layers' outputs."""
        kept = self.total if with_gradient else 0
        return VALUE_BYTES * (kept + ALIVE_AT_ONCE * self.largest)


@torch.no_grad()
def measure(network: nn.Module, call: Callable[[], object]) -> Activations:
    """Return the activations of the network's innermost modules, during a `call` of it on one sample."""
    sizes = [0]

    def note(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())

    with ExitStack() as hooks:
        for layer in network.modules():
            if not list(layer.children()):
                hooks.enter_context(layer.register_forward_hook(note))
        call()
    return Activations(sum(sizes), max(sizes))
