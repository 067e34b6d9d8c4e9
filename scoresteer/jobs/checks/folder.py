"""What a run needs of its file system. `scratch` is a hidden folder, which the caller removes."""

import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from scoresteer import ranks
from scoresteer.files import atomic, link_tree, write_text
from scoresteer.records.diagnosis import Outcome, fault, note, ok
from scoresteer.records.run import Run

LEAST_FREE = 10**8  # bytes; the demo's run would barely fit
AMPLE_FREE = 6 * 10**10  # imagenet256 keeps four checkpoints
LARGE_CHECKPOINT = 13.5e9  # imagenet256's
BLOCK = 2**22
MOST_WRITTEN = 2**28
WRITING_SECONDS = 3.0
SLOW_WRITES = 5e7  # bytes per second
VISIBLE_SECONDS = 3.0  # a network file system may take a while to show another node's file


def check_space(scratch: Path) -> Outcome:
    """Write a file as a run does, and measure the free space."""
    write_text(scratch / "written", "doctor")
    free = shutil.disk_usage(scratch).free
    message = f"{scratch.parent} has {free / 1e9:,.1f} GB free."
    if free < LEAST_FREE:
        return fault(message, "Free some space, or keep runs elsewhere.", free_gb=free / 1e9)
    if free < AMPLE_FREE:
        remedy = f"A run keeps four checkpoints, and each of imagenet256's is {LARGE_CHECKPOINT / 1e9} GB."
        return note(message, f"{remedy} Keep large runs elsewhere.", free_gb=free / 1e9)
    return ok(message, free_gb=free / 1e9)


def check_locks(scratch: Path) -> Outcome:
    run = Run(scratch)
    with run.locked("train"):
        excludes = run.is_training()
    if not excludes:
        return fault("A held lock does not keep a second job out.", _lock_remedy(scratch))
    if run.is_training():
        return fault("A lock stays held after its release.", _lock_remedy(scratch))
    return ok("A run's lock keeps a second job out.")


def _lock_remedy(scratch: Path) -> str:
    return (
        f"Have {scratch.parent} mounted with locks for all nodes (Lustre: flock, not localflock; NFS: "
        "neither nolock nor local_lock), or keep runs elsewhere."
    )


def check_links(scratch: Path) -> Outcome:
    original = scratch / "original"
    write_text(original, "doctor")
    link_tree(original, scratch / "link")
    return ok("Hard links work.")


def check_speed(scratch: Path, nodes: int) -> Outcome:
    """Time a synced write. All `nodes` write at once, as in a save, and take a tenth of the room at most."""
    most = min(MOST_WRITTEN, shutil.disk_usage(scratch).free // (10 * nodes))
    block = os.urandom(BLOCK)  # zeros would flatter a file system that compresses
    path = scratch / "large"
    written = 0
    start = time.monotonic()
    with atomic(path) as file:
        while not written or (written < most and time.monotonic() - start < WRITING_SECONDS):
            written += file.write(block)
    speed = written / (time.monotonic() - start)
    path.unlink()
    message = f"Writes reach {speed / 1e6:,.0f} MB/s."
    if speed < SLOW_WRITES:
        message += f" One node would take {LARGE_CHECKPOINT / speed:,.0f} s to save imagenet256."
        remedy = "Keep runs on a faster file system, or raise slurm.warning to outlast a save."
        return note(message, remedy, mb_per_second=speed / 1e6)
    return ok(message, mb_per_second=speed / 1e6)


def check_sharing(scratch: Path) -> Outcome:
    """See whether this rank finds rank 0's file, and is kept out by its lock. Every rank must call it."""
    run = Run(scratch.with_name(ranks.first(lambda: scratch.name)))
    marker = run.path / "shared"
    with ExitStack() as stack:
        ranks.first(lambda: write_text(marker, "doctor"))
        ranks.first(lambda: stack.enter_context(run.locked("train")))
        found = _appears(marker)
        excluded = found and run.is_training()
        ranks.most(0)  # rank 0 holds the lock until all have tried it
    if not found:
        return fault(
            f"{scratch.parent} is not the folder that rank 0 writes to.",
            "Keep runs on a file system that every node mounts under the same name.",
        )
    if not excluded:
        return fault("The lock that rank 0 holds does not keep this rank out.", _lock_remedy(scratch))
    return ok("Every rank sees rank 0's files and its lock.")


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
