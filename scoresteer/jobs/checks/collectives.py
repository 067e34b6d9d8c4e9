"""Whether the ranks can sum a tensor, and how fast. Every rank must call these."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from scoresteer import ranks
from scoresteer.records.diagnosis import Outcome, fault, note, ok

REPEATS = 3
HOST_VALUES = 2**20
DEVICE_VALUES = 2**25
# Bytes per second, below which the ranks have most likely missed the fast network.
SLOW_GLOO = 2e7
SLOW_NCCL = 3e9


def check_gloo() -> Outcome:
    """Sum over the CPUs' group, which carries votes and figures even when GPUs train."""
    remedy = "Set GLOO_SOCKET_IFNAME to the interface of the fast network."
    return _check_sum(ranks.reduce, torch.ones(HOST_VALUES), SLOW_GLOO, remedy)


def check_nccl(device: torch.device) -> Outcome:
    """Sum over the group that carries gradients."""
    remedy = (
        "Run with NCCL_DEBUG=INFO to see the transport. NET/Socket on a cluster with InfiniBand means that "
        "its libraries or devices are missing: load the site's modules, or set NCCL_IB_HCA."
    )
    return _check_sum(_device_sum, torch.ones(DEVICE_VALUES, device=device), SLOW_NCCL, remedy)


def _device_sum(values: Tensor) -> Tensor:
    dist.all_reduce(values)
    return values


def _check_sum(summed: Callable[[Tensor], Tensor], ones: Tensor, slow: float, remedy: str) -> Outcome:
    """Verify and time an all-reduce. Over W ranks, each link carries 2 (W - 1) / W of the tensor."""
    world = ranks.count()
    wanted = world * (world + 1) / 2
    seconds = []
    right = []
    for _ in range(1 + REPEATS):  # the first also connects
        start = time.monotonic()
        total = summed(ones * (ranks.rank() + 1))
        right.append(bool((total == wanted).all()))  # this also waits for the device
        seconds.append(time.monotonic() - start)
    speed = 2 * (world - 1) / world * ones.nbytes / ranks.most(min(seconds))
    if not all(right):
        return fault(
            "A sum over the ranks came back wrong.",
            "The link or its driver corrupts data, so do not train on it. Between GPUs of one node, try "
            "NCCL_P2P_DISABLE=1; otherwise tell the site, and avoid the node (--directive=--exclude=NODE).",
        )
    message = f"{world} ranks sum correctly, at {speed / 1e9:.3g} GB/s."
    if speed < slow:
        return note(f"{message} That is slow.", remedy, gb_per_second=speed / 1e9)
    return ok(message, gb_per_second=speed / 1e9)
