"""Giving each matrix to one rank, and moving tensors to that owner and back.

The ranks form a (replicas, shards) mesh, whose rows are usually the nodes. Whole matrices move only within a
row. Between rows each rank sends just its shard, so that a result enters each node once, over all its links.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from scoresteer import ranks
from scoresteer.watchdog.watch import is_watched

ByParameter = dict[Tensor, Tensor]


def mesh_of(device: torch.device, shards: int) -> DeviceMesh:
    """Return all the ranks in rows of `shards`. Every rank must call it."""
    shape = (ranks.count() // shards, shards)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard"))
    if is_watched():
        # New groups get NCCL's ten minutes, which would end a job in which one rank compiles or awaits data.
        for group in mesh.get_all_groups():
            group.set_timeout(ranks.PATIENCE)
    return mesh


def assign(costs: Sequence[int], replicas: int, shards: int) -> list[int]:
    """Return a rank for each cost: the dearest first, each to the rank that has the least (Graham, 1969).

    Of equally busy ranks, one in the least busy row is taken, which evens out what the rows send.
    """
    loads = [0] * (replicas * shards)
    row_loads = [0] * replicas
    owners = [0] * len(costs)
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        owner = min(range(len(loads)), key=lambda rank: (loads[rank], row_loads[rank // shards]))
        loads[owner] += costs[k]
        row_loads[owner // shards] += costs[k]
        owners[k] = owner
    return owners


class Owners:
    """Which rank works on each parameter. Every rank must call `collect` and `spread`, with the same keys.

    Args:
        costs: The FLOPs that each parameter's update takes.
        mesh: That of `mesh_of`, which FSDP must use too. With None this rank owns everything.
    """

    def __init__(self, costs: Mapping[Tensor, int], mesh: DeviceMesh | None) -> None:
        self.mesh = mesh
        self.replicas, self.shards = (1, 1) if mesh is None else mesh.shape
        self.rank = 0 if mesh is None else ranks.rank()
        self.row = self.rank // self.shards
        self.owner = dict(zip(costs, assign(list(costs.values()), self.replicas, self.shards), strict=True))
        # The numbers in one shard. FSDP splits the first axis, and pads it to a multiple of the shards.
        self.width = {p: math.ceil(len(p) / self.shards) * p.shape[1:].numel() for p in costs}

    def is_mine(self, parameter: Tensor) -> bool:
        return self.owner[parameter] == self.rank

    def collect(self, held: ByParameter) -> ByParameter:
        """Return the whole tensors that this rank owns, from what it holds of each: a shard, or all."""
        whole = {p: tensor for p, tensor in held.items() if self.is_mine(p) and not ranks.is_sharded(p)}
        sharded = self._by_row([p for p in held if ranks.is_sharded(p)])[self.row]
        if not sharded:
            return whole
        mine = [p for p in sharded if self.is_mine(p)]
        sent = torch.cat([_padded(held[p].flatten(), self.width[p]) for p in sharded])
        received = sent.new_empty(self.shards, self._total(mine))
        self._trade(received.view(-1), [received.shape[1]] * self.shards, sent, self._totals(sharded))
        return whole | {p: _unpadded(part, p.shape) for p, part in self._split(received, mine).items()}

    def spread(self, results: ByParameter, parameters: Sequence[Tensor], dtype: torch.dtype) -> ByParameter:
        """Return what this rank holds of each parameter's result, from the whole `results` that it owns."""
        if self.mesh is None:
            return results
        sharded = [p for p in parameters if ranks.is_sharded(p)]
        whole = [p for p in parameters if not ranks.is_sharded(p)]
        spread = {}
        if sharded:
            rows = self._by_row(sharded)
            shards = self._deal(results, rows, dtype, sharded[0].device)
            for p, part in self._unpacked(shards, rows).items():
                spread[p] = _unpadded(part, ranks.local(p).shape)
        if whole:
            rows = self._by_row(whole)
            shards = self._deal(results, rows, dtype, whole[0].device)
            for p, part in self._unpacked(self._stacked(shards, "shard"), rows).items():
                spread[p] = _unpadded(part, p.shape)
        return spread

    def _deal(
        self, results: ByParameter, rows: list[list[Tensor]], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return (replicas, n): this rank's shards of the results of each row, end to end and padded."""
        ours = rows[self.row]
        received = torch.zeros(max(map(self._total, rows)), dtype=dtype, device=device)
        if ours:
            parts = [self._as_shards(results[p], self.width[p]) for p in ours if self.is_mine(p)]
            sent = torch.cat([received.new_empty(self.shards, 0), *parts], 1)
            filled = received[: self._total(ours)]
            self._trade(filled, self._totals(ours), sent.view(-1), [sent.shape[1]] * self.shards)
        return self._stacked(received, "replica")

    def _as_shards(self, tensor: Tensor, width: int) -> Tensor:
        return _padded(tensor.flatten(), self.shards * width).view(self.shards, width)

    def _trade(self, received: Tensor, sizes_in: list[int], sent: Tensor, sizes_out: list[int]) -> None:
        """Send a part of `sent` to each rank of this row, and fill `received` with a part from each."""
        assert self.mesh is not None
        dist.all_to_all_single(received, sent, sizes_in, sizes_out, self.mesh.get_group("shard"))

    def _stacked(self, tensor: Tensor, axis: str) -> Tensor:
        """Return the tensors of the ranks along one axis of the mesh, on a new first axis."""
        assert self.mesh is not None
        group = self.mesh.get_group(axis)
        if group.size() == 1:
            return tensor[None]
        stack = tensor.new_empty(group.size(), *tensor.shape)
        dist.all_gather(list(stack), tensor, group)
        return stack

    def _by_row(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return the parameters that each row owns, in the order of their owners."""
        rows: list[list[Tensor]] = [[] for _ in range(self.replicas)]
        for p in sorted(parameters, key=self.owner.__getitem__):
            rows[self.owner[p] // self.shards].append(p)
        return rows

    def _total(self, parameters: Sequence[Tensor]) -> int:
        return sum(self.width[p] for p in parameters)

    def _totals(self, row: Sequence[Tensor]) -> list[int]:
        """Return the total width of what each rank of a row owns."""
        totals = [0] * self.shards
        for p in row:
            totals[self.owner[p] % self.shards] += self.width[p]
        return totals

    def _split(self, packed: Tensor, parameters: Sequence[Tensor]) -> ByParameter:
        """Return each parameter's columns of (..., n), less any padding at the end."""
        if not parameters:
            return {}
        parts = packed[..., : self._total(parameters)].split([self.width[p] for p in parameters], -1)
        return dict(zip(parameters, parts, strict=True))

    def _unpacked(self, packed: Tensor, rows: list[list[Tensor]]) -> ByParameter:
        """Return each parameter's columns of (..., replicas, n)."""
        parts: ByParameter = {}
        for columns, row in zip(packed.unbind(-2), rows, strict=True):
            parts |= self._split(columns, row)
        return parts


def _padded(flat: Tensor, length: int) -> Tensor:
    return flat if len(flat) == length else F.pad(flat, (0, length - len(flat)))


def _unpadded(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor.flatten()[: shape.numel()].view(shape)
