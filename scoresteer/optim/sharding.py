"""Compilation, activation checkpointing and sharding, block by block. None of them renames a weight."""

from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from scoresteer.networks.blocks import named_blocks
from scoresteer.settings.training import Execution


def blocks(model: nn.Module) -> list[nn.Module]:
    return list(named_blocks(model).values())


def arrange(model: nn.Module, settings: Execution, device: torch.device, mesh: DeviceMesh | None) -> None:
    """Change `model` in place. `mesh` is the strategy's device mesh under FSDP, and otherwise None."""
    if settings.checkpoint_activations:
        for block in blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    compiled = device.type == "cuda" if settings.compile == "auto" else settings.compile
    if compiled:
        _compile(blocks(model))
    if mesh is not None:
        _shard(model, mesh)


def _compile(parts: list[nn.Module]) -> None:
    dynamo = torch._dynamo.config
    # Blocks of different widths share one `forward`, and each width counts as a recompilation.
    dynamo.recompile_limit = max(dynamo.recompile_limit, 2 * len(parts))
    # That option cuts graphs so that gradients are reduced early, as blocks do already.
    dynamo.optimize_ddp = False
    for block in parts:
        block.compile(dynamic=False)


def _shard(model: nn.Module, mesh: DeviceMesh) -> None:
    from torch.distributed.fsdp import fully_shard

    # A frozen base stays whole: the EMA shares it, so sharding it would save nothing.
    frozen = {p for p in model.parameters() if not p.requires_grad}
    for part in (*blocks(model), model):
        fully_shard(part, mesh=mesh["data_parallel"], reshard_after_forward=True, ignored_params=frozen)
