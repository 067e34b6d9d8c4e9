"""The folder that `pack` writes to, which holds either a whole dataset or nothing that a loader takes."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from scoresteer.datamodules.samples.names import is_litter
from scoresteer.datamodules.shards.manifest import MANIFEST, UNFINISHED
from scoresteer.errors import UserError
from scoresteer.locks import file_lock
from scoresteer.terminal import printable

_PACKED_FILE = re.compile(r"(train|validation)(-\d{6}\.tar|\.index\.npy)|classes\.txt")
_LOCK_SECONDS = 2  # The workers of a pack that was killed hold its lock for a moment longer.
PROGRESS = ".progress"  # In the folder: the record from which a later job resumes.


def staged_files(folder: Path) -> list[Path]:
    """Return the files of the dataset that is being written in `folder`."""
    return list(folder.glob("[!.]*"))


def _leftovers(out: Path) -> list[Path]:
    """Return what an interrupted pack had already moved into place."""
    if not (out / UNFINISHED / MANIFEST).exists():
        return []
    return [path for path in out.iterdir() if _PACKED_FILE.fullmatch(path.name)]


def check_empty(out: Path) -> None:
    """Refuse an `out` that holds anything but the remains of an interrupted pack."""
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a new or empty folder.")
    if not out.is_dir():
        return
    ours = {*_leftovers(out), out / UNFINISHED}
    others = [path.name for path in out.iterdir() if path not in ours and not is_litter(path.name)]
    if others:
        raise UserError(f"--out {out} already holds {printable(min(others))}. Give a new or empty folder.")


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yield a folder whose files move into `out` at the end. Until then, loaders refuse `out`.

    The folder holds what an interrupted pack left. After a failure it stays if it has a `PROGRESS` file.
    """
    folder = out / UNFINISHED
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with file_lock(folder / ".lock", _LOCK_SECONDS):
            check_empty(out)
            for path in _leftovers(out):
                path.replace(folder / path.name)
            try:
                yield folder
            except BaseException:
                if not (folder / PROGRESS).exists():
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            manifest_last = sorted(staged_files(folder), key=lambda path: path.name == MANIFEST)
            for path in manifest_last:
                path.replace(out / path.name)
            shutil.rmtree(folder, ignore_errors=True)
        # On NFS the open lock lingers as a .nfs file, so the folder can go only once that is closed.
        with suppress(OSError):
            folder.rmdir()
    except Timeout:
        raise UserError(f"Another pack is writing to {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        if error.errno is None:  # It is one of ours, such as a worker's death, and explains itself.
            raise
        raise UserError(f"Cannot write to {out}: {error.strerror}.") from None
