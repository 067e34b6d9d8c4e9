"""This rank's share of the tensors to save, copied to the host so that training can go on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner

from scoresteer import ranks
from scoresteer.networks.checkpoints.schema import Tensors
from scoresteer.networks.checkpoints.shards import Slice

MOST_WRITERS = 32  # of what many ranks hold alike: each rank opens every file on a resume
SMALL = 2**20  # bytes. The first holder writes such a tensor, so BatchNorm's statistics are those of rank 0


class Key(NamedTuple):
    part: str
    name: str
    offsets: tuple[int, ...]


def _held(parts: Mapping[str, Tensors]) -> dict[Key, torch.Tensor]:
    """Return what this rank holds of each tensor, less the empty slices that FSDP leaves to some ranks."""
    held = {}
    for part, tensors in parts.items():
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(tensors))
        for item in planner.create_local_plan().items:
            values = planner.resolve_data(item)
            assert isinstance(values, torch.Tensor) and item.tensor_data is not None
            if values.numel() or not item.tensor_data.size.numel():
                held[Key(part, item.index.fqn, tuple(item.tensor_data.chunk.offsets))] = values.detach()
    return held


def assign(sizes_by_rank: Sequence[Mapping[Key, int]]) -> dict[Key, int]:
    """Return the rank that writes each slice, so that they write about as many bytes each.

    Args:
        sizes_by_rank: The bytes of the slices that each rank holds.
    """
    holders = defaultdict(list)
    for rank, sizes in enumerate(sizes_by_rank):
        for key in sizes:
            holders[key].append(rank)
    loads = [0] * len(sizes_by_rank)
    writers = {}
    for key in sorted(holders, key=lambda key: len(holders[key])):  # those with no choice first
        first = holders[key][0]
        size = sizes_by_rank[first][key]
        choices = [rank for rank in holders[key] if rank < MOST_WRITERS and size >= SMALL]
        writers[key] = min(choices, key=loads.__getitem__, default=first)
        loads[writers[key]] += size
    return writers


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    is_pinned: bool


class Snapshot:
    """Host buffers that last from save to save, since making them takes longer than filling them."""

    def __init__(self) -> None:
        self._held: dict[Key, Form] = {}
        self._assigned: dict[Key, Form] = {}  # those of them that this rank writes
        self._buffers: dict[Key, torch.Tensor] = {}

    def plan(self, parts: Mapping[str, Tensors]) -> dict[Key, torch.Tensor]:
        """Settle which slices this rank writes, and return them. Every rank must call it."""
        held = _held(parts)
        forms = {key: Form(values.shape, values.dtype, values.is_cuda) for key, values in held.items()}
        if ranks.most(forms != self._held):
            sizes_by_rank = ranks.gather({key: values.nbytes for key, values in held.items()})
            writers = ranks.first(lambda: assign(sizes_by_rank))
            self._held = forms
            self._assigned = {key: form for key, form in forms.items() if writers[key] == ranks.rank()}
            self._buffers = {}
        return {key: held[key] for key in self._assigned}

    def allocate(self) -> None:
        """Make the buffers that the plan lacks. Zeroing them has the system map their pages now."""
        for key, form in self._assigned.items():
            if key not in self._buffers:
                buffer = torch.zeros(form.shape, dtype=form.dtype)
                self._buffers[key] = buffer.pin_memory() if form.is_pinned else buffer

    def take(self, parts: Mapping[str, Tensors]) -> dict[str, dict[str, Slice]]:
        """Return a copy of this rank's share by part, valid until the next call. Every rank must call it."""
        originals = self.plan(parts)
        self.allocate()
        share: dict[str, dict[str, Slice]] = {part: {} for part in parts}
        for key, values in originals.items():
            copy = self._buffers[key].copy_(values, non_blocking=True)
            share[key.part][key.name] = Slice(key.offsets, copy)
        for device in {values.device for values in originals.values() if values.is_cuda}:
            torch.cuda.synchronize(device)
        return share
