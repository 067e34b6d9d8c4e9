"""Writing a checkpoint from all ranks while training goes on. It appears whole, or not at all."""

import shutil
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from scoresteer import ranks
from scoresteer.errors import UserError, disk_full, exhausted_memory
from scoresteer.files import partial_beside, sync_folder
from scoresteer.networks.checkpoints import schema, shards
from scoresteer.networks.checkpoints.snapshot import Snapshot
from scoresteer.records import checkpoint_index
from scoresteer.records.checkpoint_index import Index, Shard
from scoresteer.records.run import FORMAT_VERSION
from scoresteer.watchdog import patient

Share = Mapping[str, Mapping[str, shards.Slice]]  # by part, then by name


class Writer:
    """Writes one checkpoint at a time. Every rank must make one, and call its methods but for `check`."""

    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._group = ranks.host_group("writer") if ranks.count() > 1 else None
        self._outcome: Future[None] = Future()
        self._outcome.set_result(None)

    def prepare(self, checkpoint: schema.CheckpointData) -> None:
        """Make the host's buffers for tensors like these in the background, so that no save waits for it."""
        self.finish()
        self._snapshot.plan(schema.split(checkpoint)[1])
        self._in_background(self._snapshot.allocate)

    def start(
        self, path: Path, checkpoint: schema.CheckpointData, then: Callable[[], None] | None = None
    ) -> None:
        """Copy the tensors, and write them in the background.

        Args:
            path: The checkpoint's folder, which must not exist.
            checkpoint: The tensors that this rank holds. The other values count on rank 0 alone.
            then: What rank 0 does, in the background too, once the checkpoint is whole.
        """
        self.finish()
        values, parts = schema.split(checkpoint)
        share = self._snapshot.take(parts)
        partial = path.with_name(ranks.first(lambda: partial_beside(path).name))

        def write() -> None:
            receipts = ranks.gather(_write_share(partial, share), self._group)
            if receipts:
                _commit(partial, path, values, list(share), receipts)
                if then:
                    then()

        self._in_background(write)

    def check(self) -> None:
        """On rank 0, raise the error of a write that has failed on any rank. It does not wait."""
        if self._outcome.done():
            self._outcome.result()

    def join(self) -> None:
        """Wait for this rank's thread, whatever comes of it. It needs no other rank's main thread."""
        with patient():  # a sync to a busy file system shows no sign of life
            self._outcome.exception()

    def finish(self) -> None:
        """Wait until the checkpoint is whole, or raise on every rank why it is not."""
        self.join()
        ranks.first(self.check)

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._outcome.set_exception(error)
            else:
                self._outcome.set_result(None)

        self._outcome = Future()
        threading.Thread(target=run, daemon=True).start()  # a second Ctrl-C need not wait for a daemon


def _write_share(folder: Path, share: Share) -> dict[str, Shard] | Exception:
    """Return the shards that were written, or else the error: rank 0 waits to hear from every rank."""
    written = {}
    try:
        for part, slices in share.items():
            name = f"{part}/{ranks.rank():05d}.safetensors"
            if slices:
                written[name] = shards.write(folder / name, slices)
                sync_folder(folder / part)
    except Exception as error:
        return error
    return written


def _commit(
    partial: Path,
    path: Path,
    values: dict[str, Any],
    parts: list[str],
    receipts: list[dict[str, Shard] | Exception],
) -> None:
    """Write the index, with its parts in the given order, and give the folder its name."""
    try:
        written: dict[str, Shard] = {}
        for receipt in receipts:
            if isinstance(receipt, Exception):
                raise receipt
            written |= receipt
        names = sorted(written, key=lambda name: parts.index(name.rpartition("/")[0]))
        index = Index(values | {"format_version": FORMAT_VERSION}, {name: written[name] for name in names})
        checkpoint_index.write(partial, index)
        checkpoint_index.read(partial)  # a folder that the nodes do not share lacks the others' shards
        sync_folder(partial)
        partial.rename(path)
        sync_folder(path.parent)  # before any earlier checkpoint is pruned
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)
        if exhausted_memory(error):
            raise
        raise disk_full(error, str(path.resolve())) or UserError(
            f"Could not write {path.resolve()}: {error}. Earlier checkpoints are intact: see that every node "
            "can write to that folder, then run the same command again."
        ) from error
