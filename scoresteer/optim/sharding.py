"""Compilation, activation checkpointing and sharding, block by block. None of them renames a weight."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scoresteer.settings.training import Execution


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated parts of any network: the outermost members of its ModuleLists."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from blocks(child)


def arrange(model: nn.Module, settings: Execution, device: torch.device, mesh: Any) -> None:
    """Change `model` in place. `mesh` is the strategy's device mesh under FSDP, and otherwise None."""
    compiled = device.type == "cuda" if settings.compile == "auto" else settings.compile
    if compiled:  # blocks of different widths share one `forward`, and each width counts as a recompilation
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, 2 * len(list(blocks(model))))
        limits.optimize_ddp = (
            False  # it cuts graphs so that gradients are reduced early, as blocks do already
        )
    for block in blocks(model):
        if settings.checkpoint_activations:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiled:
            block.compile(dynamic=False)
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        # A frozen base stays whole: the average shares it, so sharding it would save nothing.
        frozen = {p for p in model.parameters() if not p.requires_grad}
        for part in (*blocks(model), model):
            fully_shard(part, mesh=mesh["data_parallel"], reshard_after_forward=True, ignored_params=frozen)
