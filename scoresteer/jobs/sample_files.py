"""The forms in which `sample` writes. Every rank enters one, and writes its own share."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import filelock
import numpy as np
import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.datamodules.samples.npz import write_batch
from scoresteer.errors import UserError
from scoresteer.evaluation.sheets import to_image
from scoresteer.files import atomic

BATCH = "samples.npz"
SHEET = "sheet.png"
SUMMARY = "samples.json"
Draw = Callable[[Tensor], Tensor]  # indices -> their samples, on the CPU


def check_unused(out: Path) -> None:
    """Refuse a folder in which `sample` would replace a file."""
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    taken = [path for path in (out / BATCH, out / SHEET, out / SUMMARY) if path.exists()]
    if taken := taken or list(islice(out.glob("images/*"), 1)):
        raise UserError(f"{out} already holds files of samples, such as {taken[0]}. Choose another --out.")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Be the only job that writes samples to `out`. Every rank must enter."""
    lock = filelock.FileLock(out / ".sample.lock", timeout=0)

    def claim() -> None:
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another `sample` job is writing {out}. Choose another --out.") from None
        check_unused(out)

    try:
        ranks.first(claim)
        yield
        if lock.is_locked:  # from here on, the summary keeps other jobs out
            Path(lock.lock_file).unlink(missing_ok=True)
    finally:
        lock.release()


@contextmanager
def as_pngs(draw: Draw, out: Path, n: int) -> Iterator[Draw]:
    (folder := out / "images").mkdir(parents=True, exist_ok=True)
    digits = max(6, len(str(n - 1)))

    def write(index: Tensor) -> Tensor:
        paths = [folder / f"{i:0{digits}d}.png" for i in index.tolist()]
        list(threads.map(lambda image, path: to_image(image).save(path), images := draw(index), paths))
        return images

    with ThreadPoolExecutor() as threads:
        yield write


@contextmanager
def as_npz(draw: Draw, out: Path, n: int, job: str, others: Mapping[str, np.ndarray]) -> Iterator[Draw]:
    """Chunks wait in files until all are done, so the same `job` goes on from where it was stopped.

    Images get ADM's layout, `arr_0` of (n, H, W, 3) uint8. Anything else is the array `samples`.
    """
    waiting = out / f".{BATCH}.partial" / job

    def write(index: Tensor) -> Tensor:
        if (path := waiting / f"{index[0]:09d}.npy").exists():
            return torch.from_numpy(np.load(path))
        samples = draw(index)
        with atomic(path) as file:
            np.save(file, samples.numpy())
        return samples

    def join() -> None:
        paths = sorted(waiting.glob("*.npy"))
        if np.load(paths[0]).dtype == np.uint8:
            chunks = (np.moveaxis(x.repeat(3 // x.shape[1], 1), 1, 3) for x in map(np.load, paths))
            write_batch(out / BATCH, "arr_0", n, chunks, others)
        else:
            write_batch(out / BATCH, "samples", n, map(np.load, paths), {})
        shutil.rmtree(waiting.parent)

    yield write
    ranks.gather(None)  # until every rank has written its share
    ranks.first(join)
