"""Compiled kernels that outlast the node on which they were made.

Inductor keeps its many small files and locks where it would anyway: on the node, or in the user's
TORCHINDUCTOR_CACHE_DIR. One rank packs them into one file in our cache, and later jobs unpack that.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from scoresteer import ranks
from scoresteer.files import cache_dir, write_bytes
from scoresteer.networks.blocks import kind_of
from scoresteer.networks.weights import short_hash

log = logging.getLogger(__name__)

Purpose = Literal["training", "sampling"]

_restored: set[Path] = set()
_unsaved: dict[Purpose, Path] = {}


def _private_folder() -> Path:
    """Return a folder that only this user can write to. Kernels are code, and teams share caches."""
    folder = cache_dir("compiled") / str(os.getuid())
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return folder


def _file_name(purpose: Purpose, blocks: Sequence[nn.Module]) -> str:
    """Return the name of the file for these blocks. Inductor itself checks that each kernel fits."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    kinds = sorted({kind_of(block) for block in blocks})
    return f"{purpose}-{short_hash(str(torch.__version__), gpu, kinds)}.bin"


def restore(purpose: Purpose, blocks: Sequence[nn.Module]) -> None:
    """Unpack what an earlier job compiled for such blocks, once in a process."""
    try:
        path = _private_folder() / _file_name(purpose, blocks)
        if path in _restored:
            return
        _restored.add(path)
        _unsaved[purpose] = path
        if path.exists():
            torch.compiler.load_cache_artifacts(path.read_bytes())
    except Exception as error:  # damaged pickles fail in many ways, and compiling again is always right
        log.warning("Compiling anew, because the compile cache cannot be used: %s", error)


def save(purpose: Purpose) -> None:
    """Pack what has been compiled since `restore`, on rank 0. Further calls do nothing.

    Each purpose has its own file, because torch unpacks only what was new when a file was packed.
    """
    path = _unsaved.pop(purpose, None)
    if path is None or ranks.rank() > 0:
        return
    packed = torch.compiler.save_cache_artifacts()
    if packed is None:
        return
    try:
        write_bytes(path, packed[0])
    except OSError as error:
        log.warning("The next job will have to compile again: %s", error)
