"""The checks that there are, and what a worker is told and tells. It loads without torch."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from scoresteer.records.diagnosis import Finding, Outcome, skipped


@dataclass(frozen=True)
class Check:
    """A check. Those of the scope `together` need the ranks to meet; the others run once in their scope."""

    scope: Literal["rank", "node", "job", "together"]
    remedy: str  # if it raises, hangs or crashes
    needs: tuple[str, ...] = ()  # the checks after whose fault it is pointless


ELSEWHERE = "or keep runs on another file system."
CHECKS = {
    "driver": Check("rank", "See whether nvidia-smi works here, and install the torch that fits its driver."),
    "arithmetic": Check("rank", "Look for errors in `nvidia-smi -q`, or reinstall torch.", ("driver",)),
    "compiler": Check(
        "node",
        "Install or load gcc, g++ and Python's headers (python3-dev), or set execution.compile=false. On a "
        "CPU, only execution.compile=true needs them.",
        ("driver",),
    ),
    "folder": Check("node", f"See that the folder is mounted, and that you may write to it; {ELSEWHERE}"),
    "locks": Check("node", f"Have the folder mounted with working locks, {ELSEWHERE}", ("folder",)),
    "links": Check("node", "Keep runs on a file system with hard links, which nightly needs.", ("folder",)),
    "speed": Check("node", f"Look at your quota and at the file system's health, {ELSEWHERE}", ("folder",)),
    "features": Check("node", "Download the weights again, or choose other evaluation.features."),
    "wandb": Check("job", "Set wandb.mode=offline, or on a node with no internet set HTTPS_PROXY."),
    "gloo": Check(
        "together",
        "Set GLOO_SOCKET_IFNAME to an interface by which all nodes reach each other (`ip address` lists "
        "them), and see that no firewall stands between nodes.",
        ("ranks", "driver"),
    ),
    "sharing": Check(
        "together", f"See that every node mounts the folder, {ELSEWHERE}", ("ranks", "driver", "folder")
    ),
    "nccl": Check(
        "together",
        "Run with NCCL_DEBUG=INFO. Set NCCL_SOCKET_IFNAME to an interface that all nodes share. If "
        "NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 helps, that link is at fault. A container needs a large "
        "/dev/shm.",
        ("ranks", "driver"),
    ),
}


class Request(BaseModel, frozen=True, defer_build=True):
    """What a worker is to check."""

    checks: list[str]
    folder: Path  # of the runs; it need not exist
    scratch_name: str  # of the hidden folder that the checks write to
    accelerator: str
    devices: int | str
    judging: dict[str, str]  # the keys of `Judging` that the user gave

    def scratch(self) -> Path:
        """Return the hidden folder, inside the nearest folder on the way to `folder` that exists."""
        existing = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        return existing / self.scratch_name


class Event(BaseModel, frozen=True, defer_build=True):
    """One line of a worker's log: a check has begun, or with `outcomes`, has ended."""

    check: str
    rank: int
    outcomes: list[Outcome] | None = None
    vital: bool = True  # whether training needs what is checked; if not, its faults are only notes


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def finding(check: str, rank: int, outcome: Outcome, node: str | None = None) -> Finding:
    """Return the outcome as a finding of a node, by default this one."""
    return Finding(**outcome.model_dump(), check=check, rank=rank, node=node or node_name())


def blocked(check: str, failed: Iterable[str]) -> Outcome | None:
    """Return the outcome of a check that is pointless after faults in the `failed` ones."""
    causes = sorted(set(failed) & set(CHECKS[check].needs))
    return skipped(f"Not run, after the fault in {' and '.join(causes)}.") if causes else None
