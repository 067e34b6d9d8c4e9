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
        self._descriptors: dict[int, int] = {}
        process_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_open = max(1, min(process_limit // 4, 2048))
        weakref.finalize(self, _close, self._descriptors)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.shards,)

    def _open(self, shard: int) -> int:
        if len(self._descriptors) >= self._max_open:
            # The newest goes: lanes are cyclic, so the oldest is needed next.
            os.close(self._descriptors.popitem()[1])
        self._descriptors[shard] = os.open(self.shards[shard].name, os.O_RDONLY)
        return self._descriptors[shard]

    def forget(self, shard: int) -> None:
        """Close the shard, so that the next read is of the file that has its name then."""
        if shard in self._descriptors:
            os.close(self._descriptors.pop(shard))

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """Return the bytes of each (shard, offset, size)."""
        members = []
        for shard, at, size in spans:
            try:
                descriptor = self._descriptors[shard] if shard in self._descriptors else self._open(shard)
                member = os.pread(descriptor, size, at)
            except OSError as error:
                raise UserError(f"Cannot read {shown(self.shards[shard].name)}: {error.strerror}.") from None
            if len(member) < size:
                raise truncated(self.shards[shard].name)
            members.append(member)
        return members
