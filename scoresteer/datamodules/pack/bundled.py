"""Shards of the Fashion-MNIST images that ship with the package."""

import shutil
from contextlib import suppress
from importlib import resources

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shards.catalog import open_packed
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.watchdog import locked


def bundled_shards() -> str:
    """Return the folder of the bundled images' shards, packed anew if they are absent or damaged."""
    out = cache_dir("shards") / "fashion-mnist"
    with locked(out.with_suffix(".lock")):
        with suppress(UserError):
            if open_packed(str(out), exact=True):
                return str(out)
        shutil.rmtree(out, ignore_errors=True)  # A .nfs file cannot be removed, and `pack` passes over it.
        images = resources.files("scoresteer") / "assets" / "fashion-mnist-images-idx3-ubyte.gz"
        pack(str(images), out, validation=256)
    return str(out)
