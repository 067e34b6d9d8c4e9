"""The forms in which `sample` writes. Every rank enters one, and writes its own share."""

import math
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
from scoresteer.evaluation.sheets import save_sheet, to_image
from scoresteer.files import atomic
from scoresteer.locks import file_lock

BATCH = "samples.npz"
SHEET = "sheet.png"
SUMMARY = "samples.json"
Draw = Callable[[Tensor], Tensor]  # indices -> their samples, on the CPU


def check_unused(out: Path) -> None:
    """Refuse a folder in which `sample` would replace a file."""
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    taken = [path for path in (out / BATCH, out / SHEET, out / SUMMARY) if path.exists()]
    taken += islice(out.glob("images/*"), 1)
    if taken:
        raise UserError(f"{out} already holds files of samples, such as {taken[0]}. Choose another --out.")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Be the only job that writes samples to `out`. Every rank must enter."""
    lock = file_lock(out / ".sample.lock", patience=0)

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
    """Yield `draw`, made to write each image that it draws to images/, under its index."""
    folder = out / "images"
    folder.mkdir(parents=True, exist_ok=True)
    digits = max(6, len(str(n - 1)))

    def save(image: Tensor, number: int) -> None:
        to_image(image).save(folder / f"{number:0{digits}d}.png")

    def write(index: Tensor) -> Tensor:
        images = draw(index)
        list(threads.map(save, images, index.tolist()))
        return images

    with ThreadPoolExecutor() as threads:
        yield write


@contextmanager
def as_npz(draw: Draw, out: Path, n: int, job: str, others: Mapping[str, np.ndarray]) -> Iterator[Draw]:
    """Yield `draw`, made to keep each batch in a file, and join those into samples.npz at the end.

    A `job` of the same name resumes from the batches that are there. Images get ADM's layout, `arr_0` of
    (n, H, W, 3) uint8, beside the `others`. Anything else is the array `samples`.
    """
    waiting = out / f".{BATCH}.partial" / job

    def write(index: Tensor) -> Tensor:
        path = waiting / f"{index[0]:09d}.npy"
        if path.exists():
            return torch.from_numpy(np.load(path))
        samples = draw(index)
        with atomic(path) as file:
            np.save(file, samples.numpy())
        return samples

    def join() -> None:
        paths = sorted(waiting.glob("*.npy"))
        batches = map(np.load, paths)
        if np.load(paths[0]).dtype == np.uint8:
            write_batch(out / BATCH, "arr_0", n, map(_rgb_last, batches), others)
        else:
            write_batch(out / BATCH, "samples", n, batches, {})
        shutil.rmtree(waiting.parent)

    yield write
    ranks.gather(None)  # waits until every rank has written its share
    ranks.first(join)


def _rgb_last(images: np.ndarray) -> np.ndarray:
    """Return (B, H, W, 3) images for (B, 1 or 3, H, W) ones."""
    return np.moveaxis(images.repeat(3 // images.shape[1], 1), 1, 3)


def write_sheet(out: Path, images: Tensor, values: Mapping[str, Tensor], n: int) -> None:
    """Write the first of n images as one PNG: about square, with a column for each condition where that fits.

    `images` are (B, C, H, W) uint8, and `values` has the rows that each condition takes in turn.
    """
    period = max(map(len, values.values()), default=1)
    if values.keys() == {"label"} and period == n:  # classes do not take turns, so group them
        images = images[values["label"][: len(images)].argsort(stable=True)]
    columns = period if 4 <= period <= min(16, len(images)) else math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    places = torch.arange(rows * columns).view(rows, columns)
    save_sheet(out / SHEET, images[places.clamp(max=len(images) - 1)], places < len(images))
