"""Copying a checkpoint into the live tensors of any layout of ranks."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem

from scoresteer.networks.checkpoints.shards import Part
from scoresteer.networks.weights import check_fit, copy_into


class _Listed(FileSystem):
    """Lists the index's shards alone, and no stray file such as macOS leaves beside them."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def ls(self, path: object) -> list[str]:
        return [str(file) for file in self.files]


def restore(state: Mapping[str, Tensor], saved: Mapping[str, Tensor], is_whole: bool = True) -> None:
    """Overwrite live tensors, reading only the rows that this rank holds.

    Args:
        state: The live tensors by name. FSDP may have sharded them.
        saved: A part of a checkpoint, which one rank has verified.
        is_whole: Whether `state` must name all that is saved.
    """
    if not isinstance(saved, Part):
        copy_into(state, {name: saved[name] for name in saved if is_whole or name in state})
        return
    reader = dcp.HuggingFaceStorageReader(str(saved.files[0].parent))
    reader.fs = _Listed(saved.files)
    entries = reader.read_metadata().state_dict_metadata
    shapes = {
        name: entry.size for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)
    }
    check_fit(state, {name: shape for name, shape in shapes.items() if is_whole or name in state})
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # each rank reads by itself
            dcp.load(dict(state), storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:  # which is no `Exception`, so no caller would report it
        [(cause, _)] = error.failures.values()
        raise cause from None
