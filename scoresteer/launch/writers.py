"""The two forms in which `sample` writes images. Every rank enters one, and writes its own share."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from scoresteer import ranks
from scoresteer.datamodules.npz import write_batch
from scoresteer.evaluation.sheets import to_image

BATCH = "samples.npz"
Write = Callable[[Tensor, Tensor], None]  # (indices, their uint8 images)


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
def as_batch(out: Path, n: int, labels: Tensor | None, classes: Sequence[str]) -> Iterator[Write]:
    """ADM's layout: `arr_0` is (n, H, W, 3) uint8 and `arr_1` the labels, to which `classes` gives names."""
    out.mkdir(parents=True, exist_ok=True)
    parts, size = [out / f".{BATCH}.{rank}.partial" for rank in range(ranks.count())], [0, 0]
    others = {} if labels is None else {"arr_1": labels.numpy(), "classes": np.array(classes, str)}

    def write(index: Tensor, images: Tensor) -> None:
        size[:] = images.shape[2:]
        file.write(images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy().tobytes())

    try:
        with parts[ranks.rank()].open("wb") as file:
            yield write
        sizes = ranks.gather(size)
        ranks.first(lambda: write_batch(out / BATCH, (n, *max(sizes), 3), parts, others))
    finally:
        parts[ranks.rank()].unlink(missing_ok=True)
