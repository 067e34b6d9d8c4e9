"""Pack time, loader memory and the time to the first batch, at 60,000 and at 600,000 samples."""

import multiprocessing
import re
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from scoresteer import ShardDataModule, pack

COUNTS = (60_000, 600_000)


def resident_mb():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_batch_ms(folder, step, seed):
    """Return the time from no DataModule to a batch. Each seed has its own order, so nothing is reused."""
    start = time.perf_counter()
    data = ShardDataModule(folder, seed=seed)
    data.trainer = SimpleNamespace(
        global_step=step,
        accumulate_grad_batches=1,
        global_rank=0,
        world_size=1,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )
    data.on_after_batch_transfer(next(iter(data.train_dataloader())))
    return (time.perf_counter() - start) * 1e3


def stream(folder):
    """Return the memory after the imports and after an epoch, and the times to an early and a late batch."""
    before = resident_mb()
    data = ShardDataModule(folder)
    for batch in islice(data.train_dataloader(), data.info.count // data.settings.batch_size):
        data.on_after_batch_transfer(batch)
    after = resident_mb()
    jumps = [[first_batch_ms(folder, step, seed + step) for step in (0, 10**6)] for seed in range(1, 32)]
    return before, after, *map(statistics.median, zip(*jumps, strict=True))


def main():
    print("| samples | pack, s | memory, MB | of which after imports | step 0, ms | step 1,000,000, ms |")
    print("|---|---|---|---|---|---|")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source.npz")
            out = Path(scratch, "shards")
            images = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype="u1")
            np.savez(source, images=images, y=np.arange(count) % 10)
            start = time.perf_counter()
            pack(source, out)
            seconds = time.perf_counter() - start
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                before, after, first, late = pool.apply(stream, [out])
        print(
            f"| {count:,} | {seconds:.1f} | {after:.0f} | {after - before:.0f} | {first:.1f} | {late:.1f} |"
        )


if __name__ == "__main__":
    main()
