"""The checkpoint file: tensors and plain values, written whole or not at all, and verified when read."""

import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from scoresteer.errors import Damaged, UserError
from scoresteer.files import atomic
from scoresteer.records.run import FORMAT_VERSION, Run, check_version

log = logging.getLogger(__name__)


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    try:
        with atomic(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ or error  # torch raises its own error over the system's
        raise UserError(
            f"Could not write {path}: {cause}. Earlier checkpoints are intact: "
            "free some space or mend the folder, then run the same command again."
        ) from error


def read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch stores checksums, but never looks at them
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format_version"]
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise Damaged(f"{path} is damaged, or not a scoresteer checkpoint ({reason}).") from error
    check_version(version, path)
    return checkpoint


def newest_sound(run: Run) -> tuple[Path, dict[str, Any]]:
    """The newest checkpoint that reads. Damaged ones after it are reported."""
    paths = list(run.checkpoints().values())
    for path in reversed(paths):
        try:
            return path, read(path)
        except Damaged as error:
            log.warning("%s Trying the one before it.", error)
    if paths:
        raise UserError(f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or start a new run.")
    raise UserError(f"{run.path} has no checkpoint yet.")
