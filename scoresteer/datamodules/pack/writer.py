"""Writes one split as WebDataset tars, noting where each member lands."""

import hashlib
import os
from pathlib import Path

import numpy as np
from webdataset import TarWriter

from scoresteer.datamodules.shards.manifest import HEAD_BYTES, Shard, Split, index_name, index_type
from scoresteer.files import atomic

Members = dict[str, tuple[str, bytes]]  # By role: the extension and the bytes.
_DERIVED = ("latent", "text")  # They vary in their last bits with the hardware, so the digest omits them.


class SplitWriter:
    def __init__(self, folder: Path, split: str, roles: list[str], capacity: int, shard_bytes: int) -> None:
        self.folder, self.split, self.roles, self.shard_bytes = folder, split, roles, shard_bytes
        self.index = np.zeros(capacity, index_type(roles))
        self.count = 0
        self.shards: list[Shard] = []
        self.digest = hashlib.sha256()
        self._tar: TarWriter | None = None
        self._at = 0

    def write(self, key: str, label: int, members: Members) -> None:
        if self._tar is None:
            self._file = (self.folder / f"{self.split}-{len(self.shards):06d}.tar").open("wb", 2**20)
            self._tar, self._at = TarWriter(self._file, "", "", encoder=False, mtime=0), 0
            self._content = hashlib.sha256()
        if label >= 0:
            members = members | {"label": ("cls", b"%d" % label)}
        spans = {}
        # TarWriter puts members in order of extension, each in 512-byte blocks after a one-block header.
        for role, (_, data) in sorted(members.items(), key=lambda member: member[1][0]):
            spans[role] = (self._at + 512, len(data))
            self._at += 512 + -(-len(data) // 512) * 512
            self._content.update(data)
            if role not in _DERIVED:
                self.digest.update(data)
        self._tar.write({"__key__": key, **dict(members.values())})
        self.index[self.count] = (len(self.shards), label, *(spans.get(role, (0, 0)) for role in self.roles))
        self.count += 1
        if self._at >= self.shard_bytes:
            self.close()

    def close(self) -> None:
        """End the current shard."""
        if self._tar is None:
            return
        tar, self._tar = self._tar, None
        with self._file as file:
            tar.close()
            file.flush()
            os.fsync(file.fileno())
        path = Path(file.name)
        with path.open("rb") as written:
            head = hashlib.sha256(written.read(HEAD_BYTES)).hexdigest()
        stamp = self._content.hexdigest()
        self.shards.append(Shard(name=path.name, bytes=path.stat().st_size, stamp=stamp, head=head))

    def finish(self) -> Split:
        self.close()
        self.index = self.index[: self.count]
        with atomic(self.folder / index_name(self.split)) as file:
            np.save(file, self.index)
        index_hash = hashlib.sha256(self.index.data).hexdigest()
        return Split(count=self.count, shards=self.shards, index_hash=index_hash)
