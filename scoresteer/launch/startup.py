"""Getting to the first step sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Large packages make a million lasting objects. Keep the garbage collector from rescanning them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
