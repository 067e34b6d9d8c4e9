"""Compiling a network block by block, so that blocks of one kind share one graph.

Only a block's `forward` is compiled. Its hooks run outside, so they may differ from block to block.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn

from scoresteer.networks import compile_cache

Forward = Callable[..., object]
GRAPHS_PER_BLOCK = 4  # for training and for sampling, each with the adapters on and off

_is_sampling = ContextVar("is_sampling", default=False)


class _Compiled:
    """Stands in for a block's `forward`, with one graph for each shape of its inputs."""

    def __init__(self, forward: Forward) -> None:
        self.plain = forward
        self.compiled = torch.compile(forward, dynamic=False)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[Forward]]:
        """Give a copy of the block its own plain `forward`. The compiled one would run the original."""
        return partial, (self.plain,)


class _CompiledForSampling(_Compiled):
    """Stands in for a block's `forward`, with one graph for all batch sizes."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        # A compiled backward pass can run only once, and has no derivative. Guidance may need either.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.plain(*args, **kwargs)
        inputs = _tensors([*args, *kwargs.values()])
        if not inputs or inputs[0].shape[:1] == (1,):  # Dynamo would make another graph for a batch of one
            return self.plain(*args, **kwargs)
        batch_varies(*(tensor for tensor in inputs if tensor.shape[:1] == inputs[0].shape[:1]))
        return self.compiled(*args, **kwargs)


def _tensors(values: Sequence[object]) -> list[Tensor]:
    """Return the tensors among the values, and in their tuples and lists."""
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def batch_varies(*values: object) -> None:
    """Tell compiled sampling that the first axis of these tensors is the batch.

    It sees to a block's arguments itself. Call this for tensors that a hook brings into a block.
    """
    if not _is_sampling.get():
        return
    for tensor in _tensors(values):
        if tensor.ndim:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def _with_work_to_fuse(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the blocks that are more than one product or convolution."""
    return [block for block in blocks if not isinstance(block, nn.Linear | nn.Conv2d)]


def _configure(blocks: Sequence[nn.Module]) -> None:
    dynamo = torch._dynamo.config
    # Blocks of different widths share one `forward`, and each width counts as a recompilation.
    dynamo.recompile_limit = max(dynamo.recompile_limit, GRAPHS_PER_BLOCK * len(blocks))
    # That option cuts graphs so that gradients are reduced early, as blocks do already.
    dynamo.optimize_ddp = False
    # Otherwise a block with an adapter's hooks inside could be given the graph of one without.
    dynamo.skip_nnmodule_hook_guards = False
    # Otherwise `batch_varies` would have no effect on what those hooks hold.
    dynamo.force_nn_module_property_static_shapes = False


def compile_for_training(blocks: Sequence[nn.Module]) -> None:
    """Compile the blocks for good. Call `compile_cache.save` once they have run forward and backward."""
    _configure(blocks)
    compile_cache.restore("training", blocks)
    for block in _with_work_to_fuse(blocks):
        block.forward = _Compiled(block.forward)


@contextmanager
def compiled_for_sampling(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Compile the blocks for a while. The graphs outlast that, and serve any blocks of the same kinds.

    If the compiler fails, as on a machine without a C compiler, torch warns and runs the blocks as they are.
    """
    _configure(blocks)
    compile_cache.restore("sampling", blocks)
    replaced = {block: vars(block).get("forward") for block in _with_work_to_fuse(blocks)}
    token = _is_sampling.set(True)
    try:
        for block in replaced:
            plain = block.forward.plain if isinstance(block.forward, _Compiled) else block.forward
            block.forward = _CompiledForSampling(plain)
        with torch._dynamo.config.patch(suppress_errors=True):
            yield
    finally:
        _is_sampling.reset(token)
        for block, forward in replaced.items():
            vars(block).pop("forward", None)
            if forward is not None:
                block.forward = forward
    compile_cache.save("sampling")
