"""The parameters and submodules that an objective has beside its model."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scoresteer.errors import UserError, suggest
from scoresteer.networks.weights import trained_state


def owned_state(objective: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """Return the objective's trainable parameters and buffers by name, less those of the model."""
    state: dict[str, Tensor] = dict(objective.named_buffers(recurse=False))
    state |= {name: p for name, p in objective.named_parameters(recurse=False) if p.requires_grad}
    for prefix, child in objective.named_children():
        if child is not model:
            state |= {f"{prefix}.{name}": tensor for name, tensor in trained_state(child).items()}
    shared = {*model.parameters(), *model.buffers()}
    return {name: tensor for name, tensor in state.items() if tensor not in shared}


def multipliers_by_parameter(
    owned: Mapping[str, Tensor], multipliers: Mapping[str, float]
) -> dict[Tensor, float]:
    """Return the learning-rate multiplier of each owned parameter that has one.

    Args:
        owned: The objective's `owned_state`.
        multipliers: By the dotted name of a parameter or of a submodule. The longest name that fits counts.
    """
    trained = {name: tensor for name, tensor in owned.items() if tensor.requires_grad}
    found: dict[Tensor, float] = {}
    for prefix in sorted(multipliers, key=len):
        multiplier = multipliers[prefix]
        if not (isinstance(multiplier, int | float) and 0 <= multiplier < math.inf):
            raise UserError(f"lr_multipliers[{prefix!r}] is {multiplier!r}. Give a number that is 0 or more.")
        members = [tensor for name, tensor in trained.items() if f"{name}.".startswith(f"{prefix}.")]
        if not members:
            known = dict.fromkeys(name.partition(".")[0] for name in trained)
            remedy = suggest(prefix, known) if known else "It has none."
            raise UserError(
                f"lr_multipliers names {prefix!r}, which is no trainable parameter or submodule of the "
                f"objective's own. {remedy}"
            )
        found |= dict.fromkeys(members, multiplier)
    return found


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    for tensor in tensors:
        dist.broadcast(tensor, src=0)


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average over the ranks, in one exchange, the gradients of parameters that FSDP does not manage."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
    dist.all_reduce(flat)
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
