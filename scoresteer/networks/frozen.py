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
    """Return a hub id as it is, and a folder as its absolute path, so that it is found from anywhere."""
    if not name:
        return name
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


@contextmanager
def _no_weight_bars() -> Iterator[None]:
    """Hide the progress bar that transformers would draw on each rank, for a load that takes a moment."""
    logging = sys.modules.get("transformers.utils.logging")
    if logging is None or not hasattr(logging, "set_tqdm_hook"):  # it is not in use, or has no such hook
        yield
        return
    before = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


class Frozen(nn.Module):
    """A pretrained model from the folder or hub id `name`. It always stays in evaluation mode."""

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
