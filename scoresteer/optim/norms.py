"""Norms and clipping over tensors of which FSDP may have sharded some."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from scoresteer import ranks


def _by_layout(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Return the sharded tensors and the whole ones apart, since no foreach operation takes both."""
    groups: dict[bool, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(ranks.is_sharded(tensor), []).append(tensor)
    return list(groups.values())


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the norm of all the tensors together, on their device. Every rank must call it."""
    norms = [ranks.whole(nn.utils.get_total_norm(group, foreach=True)) for group in _by_layout(tensors)]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def clip(gradients: Sequence[Tensor], limit: float | None) -> Tensor:
    """Scale the gradients down to a total norm of at most `limit`, and return the norm that they had."""
    norm = total_norm(gradients)
    if limit:
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for group in _by_layout(gradients):
            torch._foreach_mul_(group, factor)
    return norm
