"""Checkpoints: folders of safetensors shards with a JSON index. Formats 1 and 2 have a single file."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from scoresteer.errors import Damaged, UserError
from scoresteer.networks.checkpoints import schema, single_file
from scoresteer.networks.checkpoints.schema import CheckpointData, Tensors
from scoresteer.networks.checkpoints.shards import Part
from scoresteer.records import checkpoint_index
from scoresteer.records.checkpoint_index import Shard
from scoresteer.records.run import Run, check_version

log = logging.getLogger(__name__)

Needs = Callable[[CheckpointData], Iterable[Tensors]]  # gives the parts that a reader is sure to use


def to_resume(checkpoint: CheckpointData) -> Iterable[Tensors]:
    return schema.split(checkpoint)[1].values()


def to_sample(checkpoint: CheckpointData) -> Iterable[Tensors]:
    return [checkpoint["ema"]]


def read(path: Path, needs: Needs | None = to_resume) -> CheckpointData:
    """Return a checkpoint, whose tensors are mapped as they are asked for.

    Only its own bytes make it `Damaged`, never the machine's troubles.

    Args:
        path: The checkpoint.
        needs: Its parts are verified at once, and the others at their first use. None is for a checkpoint
            that another rank has verified.
    """
    checkpoint = _read_folder(path) if path.is_dir() else single_file.read(path, verify=needs is not None)
    check_version(checkpoint["format_version"], path)
    for part in needs(checkpoint) if needs else ():
        if isinstance(part, Part):
            part.verify()
    return checkpoint


def _read_folder(folder: Path) -> CheckpointData:
    index = checkpoint_index.read(folder)
    by_part: dict[str, dict[str, Shard]] = defaultdict(dict)
    for name, shard in index.shards.items():
        by_part[name.rpartition("/")[0]][name] = shard
    return schema.joined(index.values, {part: Part(folder, shards) for part, shards in by_part.items()})


def newest_sound(run: Run, needs: Needs = to_resume) -> tuple[Path, CheckpointData]:
    """Return the newest checkpoint that reads. Damaged ones after it are reported."""
    paths = list(run.checkpoints().values())
    for path in reversed(paths):
        try:
            return path, read(path, needs)
        except Damaged as error:
            log.warning("%s Trying the one before it.", error)
    if paths:
        raise UserError(f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or start a new run.")
    run.check_checkpoints_are_here()
    raise UserError(f"{run.path} has no checkpoint yet.")
