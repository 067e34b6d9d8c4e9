"""Writing one split as WebDataset tars, and noting in its index where each member lands."""

import hashlib
import math
import os
from pathlib import Path
from tarfile import BLOCKSIZE

import numpy as np
from webdataset import TarWriter

from scoresteer.datamodules.shards.manifest import HEAD_BYTES, Shard, Split, index_name, index_type
from scoresteer.files import atomic

Members = dict[str, tuple[str, bytes]]  # By role: the extension and the bytes.
_DERIVED = ("latent", "text")  # They vary in their last bits with the hardware, so the digest omits them.


class _OpenShard:
    """One tar while it is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = 0  # Of the members so far, with their headers and padding.
        self._file = path.open("wb", buffering=2**20)
        self._tar = TarWriter(self._file, user="", group="", encoder=False, mtime=0)
        self._content = hashlib.sha256()

    def write(self, key: str, members: Members) -> dict[str, tuple[int, int]]:
        """Append a sample. Return the offset and size of each member, in the order in which they lie."""
        spans = {}
        # TarWriter puts members in order of extension, each in whole blocks after a one-block header.
        for role, (_, data) in sorted(members.items(), key=lambda member: member[1][0]):
            offset = self.length + BLOCKSIZE
            spans[role] = (offset, len(data))
            self.length = offset + math.ceil(len(data) / BLOCKSIZE) * BLOCKSIZE
            self._content.update(data)
        self._tar.write({"__key__": key, **dict(members.values())})
        return spans

    def close(self) -> Shard:
        """End the tar, and return its entry for the manifest."""
        with self._file as file:
            self._tar.close()
            file.flush()
            os.fsync(file.fileno())
        with self.path.open("rb") as file:
            head = hashlib.sha256(file.read(HEAD_BYTES)).hexdigest()
        size = self.path.stat().st_size
        return Shard(name=self.path.name, bytes=size, stamp=self._content.hexdigest(), head=head)


class SplitWriter:
    """Writes up to `capacity` samples with these `roles`, and starts a new shard after `shard_bytes`."""

    def __init__(self, folder: Path, split: str, roles: list[str], capacity: int, shard_bytes: int) -> None:
        self.folder = folder
        self.split = split
        self.roles = roles
        self.shard_bytes = shard_bytes
        self.index = np.zeros(capacity, index_type(roles))
        self.count = 0
        self.shards: list[Shard] = []
        self.digest = hashlib.sha256()
        self._shard: _OpenShard | None = None

    def write(self, key: str, label: int, members: Members) -> None:
        """Append a sample. A `label` of -1 is none."""
        number = len(self.shards)
        if self._shard is None:
            self._shard = _OpenShard(self.folder / f"{self.split}-{number:06d}.tar")
        if label >= 0:
            members = members | {"label": ("cls", b"%d" % label)}
        spans = self._shard.write(key, members)
        for role in spans:
            if role not in _DERIVED:
                self.digest.update(members[role][1])
        self.index[self.count] = (number, label, *(spans.get(role, (0, 0)) for role in self.roles))
        self.count += 1
        if self._shard.length >= self.shard_bytes:
            self.close()

    def close(self) -> None:
        """End the current shard, if there is one."""
        shard = self._shard
        self._shard = None  # First, so that a failure to close is not met a second time.
        if shard is not None:
            self.shards.append(shard.close())

    def finish(self) -> Split:
        """Write the index, and return the split's entry for the manifest."""
        self.close()
        self.index = self.index[: self.count]
        with atomic(self.folder / index_name(self.split)) as file:
            np.save(file, self.index)
        index_hash = hashlib.sha256(self.index.data).hexdigest()
        return Split(count=self.count, shards=self.shards, index_hash=index_hash)
