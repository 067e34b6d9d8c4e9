"""The data module of a config."""

import shutil
from contextlib import suppress
from importlib import resources

import filelock

from scoresteer import ranks
from scoresteer.datamodules.array_datamodule import ArrayDataModule
from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.datamodules.shards.catalog import open_packed
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.settings.data import BUNDLED, Data
from scoresteer.settings.finetuning import without_images


def open_data(settings: Data, seed: int = 0) -> ArrayDataModule | ShardDataModule:
    """Return the DataModule of these settings. Every rank must call it."""
    if without_images(settings.path):
        raise UserError(
            f"data.path={settings.path} holds no images, and this needs real ones. Give shards: --data for "
            "evaluate, data.path for train."
        )

    def open_here() -> ArrayDataModule | ShardDataModule:
        kind = ArrayDataModule if settings.is_arrays else ShardDataModule
        path = _bundled_shards() if settings.path == BUNDLED else settings.path
        return kind.from_settings(settings.model_copy(update={"path": path}), seed)

    return ranks.leading(open_here)


def open_shards(settings: Data) -> ShardDataModule:
    """Return the DataModule of settings that must name images. Every rank must call it."""
    data = open_data(settings)
    if not isinstance(data, ShardDataModule):
        raise UserError(f"Evaluation scores images, and {settings.path} holds arrays. Give shards of images.")
    return data


def _bundled_shards() -> str:
    """Return the folder of the bundled images' shards, packed anew if they are absent or damaged."""
    out = cache_dir("shards") / "fashion-mnist"
    with filelock.FileLock(out.with_suffix(".lock")):
        with suppress(UserError):
            if open_packed(str(out), exact=True):
                return str(out)
        shutil.rmtree(out, ignore_errors=True)  # A .nfs file cannot be removed, and `pack` passes over it.
        images = resources.files("scoresteer") / "assets" / "fashion-mnist-images-idx3-ubyte.gz"
        pack(str(images), out, validation=256)
    return str(out)
