"""The forms in which `sample` writes. Every rank enters one, and writes its own share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from scoresteer import ranks
from scoresteer.datamodules.npz import write_batch
from scoresteer.evaluation.sheets import to_image

BATCH = "samples.npz"
Write = Callable[[Tensor, Tensor], None]  # (indices, their samples on the CPU)


@contextmanager
def as_pngs(out: Path, n: int) -> Iterator[Write]:
    (folder := out / "images").mkdir(parents=True, exist_ok=True)
    digits = max(6, len(str(n - 1)))

    def write(index: Tensor, images: Tensor) -> None:
        paths = [folder / f"{i:0{digits}d}.png" for i in index.tolist()]
        list(threads.map(lambda image, path: to_image(image).save(path), images, paths))

    with ThreadPoolExecutor() as threads:
        yield write


@contextmanager
def as_npz(out: Path, n: int, name: str, others: Mapping[str, np.ndarray]) -> Iterator[Write]:
    """The array `name` of samples.npz. Each rank's rows wait in a file of their own until all are done."""
    out.mkdir(parents=True, exist_ok=True)
    parts = [out / f".{BATCH}.{rank}.partial" for rank in range(ranks.count())]
    layout: set[tuple[str, tuple[int, ...]]] = set()

    def write(index: Tensor, rows: Tensor) -> None:
        layout.add((rows.numpy().dtype.str, tuple(rows.shape[1:])))
        file.write(rows.numpy().tobytes())

    def join() -> None:
        [(dtype, shape)] = set().union(*layouts)
        write_batch(out / BATCH, name, dtype, (n, *shape), parts, others)

    try:
        with parts[ranks.rank()].open("wb") as file:
            yield write
        layouts = ranks.gather(layout)
        ranks.first(join)
    finally:
        parts[ranks.rank()].unlink(missing_ok=True)


@contextmanager
def as_batch(out: Path, n: int, labels: Tensor | None, classes: Sequence[str]) -> Iterator[Write]:
    """ADM's layout: `arr_0` is (n, H, W, 3) uint8 and `arr_1` the labels, to which `classes` gives names."""
    others = {} if labels is None else {"arr_1": labels.numpy(), "classes": np.array(classes, str)}
    with as_npz(out, n, "arr_0", others) as write:
        yield lambda index, images: write(index, images.expand(-1, 3, -1, -1).movedim(1, 3))
