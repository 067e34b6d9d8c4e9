"""The shards of a checkpoint: safetensors files, laid out as `torch.distributed.checkpoint` lays them out."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from scoresteer.errors import UserError
from scoresteer.records.checkpoint_index import Shard, damaged

OFFSETS = "DCP_SHARDING_INFO"  # torch's key in a file's metadata
VERIFIERS = 8  # threads


class Slice(NamedTuple):
    """A tensor, or the rows of it that one rank holds."""

    offsets: tuple[int, ...]  # of its first element in the whole tensor
    values: Tensor


def write(path: Path, slices: Mapping[str, Slice]) -> Shard:
    """Write and sync one shard.

    Torch's own writer builds the file in memory and holds the GIL meanwhile, which would stall training.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    offsets = {name: {"saved_offsets": each.offsets} for name, each in slices.items()}
    metadata = {"format": "pt", OFFSETS: json.dumps(offsets)}
    try:
        safetensors.torch.save_file({name: each.values for name, each in slices.items()}, path, metadata)
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        if number is None:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
    with suppress(OSError):  # some mounts, such as SMB shares, have fixed modes and refuse any change
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would let only the owner read it
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return Shard(path.stat().st_size, _sha256(path))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    """Say why a read of the checkpoint failed. Training may prune it at any time."""
    try:
        yield
    except OSError as error:
        if not checkpoint.exists():
            raise UserError(
                f"{checkpoint} was pruned or moved while it was being read. Try again."
            ) from error
        raise UserError(f"Could not read {checkpoint}: {error}. Check its disk, then try again.") from error


class Part(Mapping[str, Tensor]):
    """One part of a checkpoint, such as its weights. A tensor is mapped when it is asked for, and not kept.

    Args:
        checkpoint: The checkpoint's folder.
        shards: Those of this part, by their paths within that folder. They are verified at the first use.
    """

    def __init__(self, checkpoint: Path, shards: Mapping[str, Shard]) -> None:
        self.checkpoint = checkpoint
        self.shards = shards
        self.files = [checkpoint / name for name in shards]
        self._is_verified = False

    def verify(self) -> None:
        """Raise `Damaged` unless each shard has its checksum."""
        if self._is_verified:
            return
        with _reading(self.checkpoint), ThreadPoolExecutor(VERIFIERS) as pool:
            found = list(pool.map(_sha256, self.files))
        for (name, shard), sha256 in zip(self.shards.items(), found, strict=True):
            if sha256 != shard.sha256:
                raise damaged(self.checkpoint, f"wrong checksum of {name}")
        self._is_verified = True

    @cached_property
    def _files_by_name(self) -> dict[str, list[Path]]:
        """The files that hold each tensor's slices, in the order of their rows."""
        self.verify()
        found = defaultdict(list)
        for path in self.files:
            with _reading(self.checkpoint), safetensors.safe_open(path, "pt") as file:
                for name, place in json.loads(file.metadata()[OFFSETS]).items():
                    found[name].append((place["saved_offsets"], path))
        return {name: [path for _, path in sorted(places)] for name, places in found.items()}

    def __getitem__(self, name: str) -> Tensor:
        slices = []
        for path in self._files_by_name[name]:
            with _reading(self.checkpoint), safetensors.safe_open(path, "pt") as file:
                slices.append(file.get_tensor(name))
        return slices[0] if len(slices) == 1 else torch.cat(slices)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files_by_name)

    def __len__(self) -> int:
        return len(self._files_by_name)
