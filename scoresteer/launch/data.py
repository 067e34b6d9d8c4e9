"""The data module of a config."""

from importlib import resources

import filelock

from scoresteer import ranks
from scoresteer.datamodules.packing import pack
from scoresteer.datamodules.shards import ShardDataModule
from scoresteer.files import cache_dir
from scoresteer.launch.config import BUNDLED
from scoresteer.settings.data import Data


def open_data(settings: Data, seed: int = 0) -> ShardDataModule:
    """Every rank must call it."""

    def open_here() -> ShardDataModule:
        path = _bundled_shards() if settings.path == BUNDLED else settings.path
        return ShardDataModule(**settings.model_dump() | {"path": path}, seed=seed)

    return ranks.leading(open_here)


def _bundled_shards() -> str:
    out = cache_dir("shards") / "fashion-mnist"
    with filelock.FileLock(out.with_suffix(".lock")):
        if not (out / "manifest.json").exists():
            images = resources.files("scoresteer") / "assets" / "fashion-mnist-images-idx3-ubyte.gz"
            pack(str(images), out, validation=256)
    return str(out)
