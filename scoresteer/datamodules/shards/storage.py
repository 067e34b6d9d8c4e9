"""Byte ranges of shards on a local or shared file system."""

import os
import resource
import weakref
from collections.abc import Sequence

from scoresteer.datamodules.shards.locations import shown
from scoresteer.datamodules.shards.manifest import Shard
from scoresteer.errors import Damaged, UserError

Span = tuple[int, int, int]  # A shard's number, an offset and a size.


def truncated(name: str) -> Damaged:
    return Damaged(f"The shard {shown(name)} is truncated or has been changed. Copy or pack it again.")


def _close(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class LocalStorage:
    """Reads by offset, which forked processes can do through one descriptor."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._open: dict[int, int] = {}
        self._most = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 2048))
        weakref.finalize(self, _close, self._open)

    def __reduce__(self) -> tuple:
        return type(self), (self.shards,)

    def _descriptor(self, shard: int) -> int:
        if len(self._open) >= self._most:  # The newest goes: lanes are cyclic, so the oldest is needed next.
            os.close(self._open.popitem()[1])
        self._open[shard] = os.open(self.shards[shard].name, os.O_RDONLY)
        return self._open[shard]

    def forget(self, shard: int) -> None:
        """Close the shard, so that the next read is of the file that has its name then."""
        if shard in self._open:
            os.close(self._open.pop(shard))

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each (shard, offset, size)."""
        members = []
        for shard, at, size in spans:
            try:
                member = os.pread(self._open.get(shard) or self._descriptor(shard), size, at)
            except OSError as error:
                raise UserError(f"Cannot read {shown(self.shards[shard].name)}: {error.strerror}.") from None
            if len(member) < size:
                raise truncated(self.shards[shard].name)
            members.append(member)
        return members
