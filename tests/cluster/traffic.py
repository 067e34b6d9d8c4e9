"""One process as one of many ranks, and a count of the bytes that its collectives would move."""

from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PER_NODE = 8
OPERATIONS = ("gather", "scatter", "alltoall", "allreduce", "broadcast")


@contextmanager
def as_rank(rank, ranks):
    """Join a world whose collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank receives, or sends if those are more, with ring algorithms.

    The keys of `bytes` are (operation, dtype, whether the group spans nodes).
    """

    def __init__(self):
        super().__init__()
        self.bytes = Counter()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor comes back as plain tensors and collectives
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__.replace("_", "")
        operation = next((word for word in OPERATIONS if word in name), None)
        if operation and "c10d" in function.namespace:
            self._count(operation, args, result)
        return result

    def _count(self, operation, args, result):
        members = dist.get_process_group_ranks(_group(args))
        largest = max(sum(tensor.nbytes for tensor in _tensors(part)) for part in (*args, result))
        rounds = 2 if operation == "allreduce" else 1
        spans_nodes = len({rank // PER_NODE for rank in members}) > 1
        key = (operation, _tensors(args)[0].dtype, spans_nodes)
        self.bytes[key] += rounds * largest * (len(members) - 1) // len(members)
        self.calls[operation] += 1

    def between_nodes(self):
        return sum(count for (_, _, spans_nodes), count in self.bytes.items() if spans_nodes)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _group(args):
    for argument in args:
        if isinstance(argument, torch.ScriptObject):
            return dist.ProcessGroup.unbox(argument)
    return dist.distributed_c10d._resolve_process_group(args[-1])
