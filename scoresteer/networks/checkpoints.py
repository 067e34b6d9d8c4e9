"""The checkpoint file: tensors and plain values, written whole or not at all, and verified when read."""

import io
import logging
import os
import pickle
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import torch
from torch import Tensor

from scoresteer.errors import Damaged, DiskFull, UserError, exhausted_memory
from scoresteer.files import atomic
from scoresteer.records.run import FORMAT_VERSION, Run, check_version
from scoresteer.records.schemas import CheckpointHeader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

log = logging.getLogger(__name__)

FOLDER_ATTRIBUTE = 0x10  # MS-DOS's, in an entry of a zip directory


class SavedEMAs(TypedDict, total=False):
    ema: dict[str, Tensor]  # of the length `ema.length`
    averages: dict[float, dict[str, Tensor]]  # the other EMAs, by length


class SavedDivergence(TypedDict, total=False):
    """The fields of `optim.divergence.Divergence`."""

    window: list[float]
    lowest_median: float
    lowest_level: float
    median: float
    high_since: int | None
    calm: bool
    good_checkpoint: int
    new_checkpoint: int | None
    skipping: bool


class CheckpointData(CheckpointHeader, SavedEMAs, total=False):
    """What a checkpoint holds. Older formats lack some keys, and a new run resumes from an empty one."""

    step: int
    seconds: float  # of training so far
    weights: dict[str, Tensor]  # the model's trained state
    objective: dict[str, Tensor]  # the objective's own parameters and buffers
    optimizer: dict[str, Tensor]  # by "parameter:key"
    precision: dict[str, Any]  # the state of Lightning's loss scaler, if there is one
    divergence: SavedDivergence
    retention: dict[str, Any]


def write(path: Path, checkpoint: CheckpointData) -> None:
    """Save a checkpoint in the present format. After any failure, `path` is what it was before."""
    try:
        with atomic(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    except (OSError, RuntimeError) as error:
        if isinstance(error, DiskFull) or exhausted_memory(error):
            raise
        cause = error.__context__ or error  # torch raises its own error over the system's
        raise UserError(
            f"Could not write {path}: {cause}. Earlier checkpoints are intact: "
            "mend the folder, then run the same command again."
        ) from error


class _WatchedFile(io.FileIO):
    """Remembers a read that the system failed, which zipfile and torch would report as a bad archive."""

    failure: OSError | None = None

    def readinto(self, buffer: "WriteableBuffer") -> int | None:
        try:
            return super().readinto(buffer)
        except OSError as error:
            self.failure = error
            raise


class _Archive(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        """Ask for no more than the file has, so that a damaged length cannot exhaust the memory."""
        whole = os.fstat(self.fileno()).st_size
        return super().read(whole if size is None or size < 0 else min(size, whole))


def read(path: Path) -> CheckpointData:
    """Return a checkpoint. Only the file's own bytes make it `Damaged`, never the machine's troubles."""
    watched = _WatchedFile(path)
    with _Archive(watched) as file:
        try:
            _verify(file)
            checkpoint = _load(file)
        except Exception as error:
            if watched.failure:
                raise UserError(
                    f"Could not read {path}: {watched.failure}. Check its disk, then try again."
                ) from error
            if isinstance(error, zipfile.BadZipFile):
                reason = str(error).partition("\n")[0][:100]
                raise Damaged(f"{path} is damaged, or not a scoresteer checkpoint ({reason}).") from error
            raise
    check_version(checkpoint["format_version"], path)
    return checkpoint


def _verify(file: _Archive) -> None:
    """Raise `BadZipFile` unless each member has its checksum, which torch stores but never looks at."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                # No checksum covers these fields. Torch skips a member that is marked as a folder, and
                # returns whatever was in memory in its place.
                is_folder = member.external_attr & FOLDER_ATTRIBUTE
                if is_folder or member.compress_type or member.compress_size != member.file_size:
                    raise zipfile.BadZipFile(f"wrong entry for {member.filename!r}")
            damaged = archive.testzip()
            if damaged:
                raise zipfile.BadZipFile(f"wrong checksum in {damaged!r}")
    except (ValueError, OverflowError, EOFError, OSError, RuntimeError) as error:  # of impossible fields
        if exhausted_memory(error):
            raise
        raise zipfile.BadZipFile(str(error)) from error


def _load(file: _Archive) -> CheckpointData:
    file.seek(0)
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise zipfile.BadZipFile("it holds more than tensors and plain values") from error
    except RuntimeError as error:
        # Torch's zip reader looks at fields of the directory that Python's ignores.
        in_reader = "PytorchStreamReader" in str(error) or "inline_container" in str(error)
        if in_reader and not exhausted_memory(error):
            raise zipfile.BadZipFile(str(error)) from error
        raise
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise zipfile.BadZipFile("it has no format version")
    return cast(CheckpointData, checkpoint)


def newest_sound(run: Run) -> tuple[Path, CheckpointData]:
    """Return the newest checkpoint that reads. Damaged ones after it are reported."""
    paths = list(run.checkpoints().values())
    for path in reversed(paths):
        try:
            return path, read(path)
        except Damaged as error:
            log.warning("%s Trying the one before it.", error)
    if paths:
        raise UserError(f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or start a new run.")
    run.check_checkpoints_are_here()
    raise UserError(f"{run.path} has no checkpoint yet.")
