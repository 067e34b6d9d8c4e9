"""Pretrained encoders that never train."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from torch import nn

from scoresteer.errors import UserError


def canonical(name: str | None) -> str | None:
    """A hub id as it is, and a folder as its absolute path, so that a model can find it from anywhere."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).is_dir() else name


@contextmanager
def _no_weight_bars() -> Iterator[None]:
    """transformers would draw a bar on each rank for a load that takes a moment."""
    swap = getattr(sys.modules.get("transformers.utils.logging"), "set_tqdm_hook", lambda hook: None)
    before = swap(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        swap(before)


class Frozen(nn.Module):
    """Stays in evaluation mode whatever holds it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = canonical(name) or name

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @contextmanager
    def loading(self, kind: str) -> Iterator[None]:
        """Freeze what the block loads. The hub's clients fail in many ways; each becomes one message."""
        try:
            with _no_weight_bars(), warnings.catch_warnings():
                # diffusers passes the hub an argument that it has dropped.
                warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
                yield
        except UserError:
            raise
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise UserError(
                f"Cannot load the {kind} {self.name!r}: {cause}. Give a Hugging Face id or a folder with "
                "safetensors weights; with no network, download it first."
            ) from None
        self.requires_grad_(False).eval()
