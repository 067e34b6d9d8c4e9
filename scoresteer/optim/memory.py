"""The memory that a device has, and that a computation takes."""

import math
import weakref
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def device_memory(device: torch.device) -> float:
    """Return the bytes of a GPU. The host's memory sets no limit, since a job cannot know its share."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def used_memory(device: torch.device) -> int:
    """Return the bytes that this process's tensors take on a GPU."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


class PeakMemory(TorchDispatchMode):
    """Follows the tensors that are made inside the block. `peak` is the most bytes that they take at once."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = 0
        self.peak = 0

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs))  # a view, or a change in place, takes no memory
        for storage in _storages(result) - given:
            self.alive += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, size: int) -> None:
        self.alive -= size


def _storages(values: object) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}
