"""Files that are either whole or absent, and the folders for what can be computed again."""

import itertools
import json
import os
import shutil
import stat
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from scoresteer.errors import disk_full


class HeldFolder:
    """An open folder, which can still be found after it has been renamed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._named = path
        # Linux names each open file. By process id, so that our helper processes can use the name too.
        link = Path("/proc/self").resolve() / "fd" / str(self._descriptor)
        self.link = link if link.exists() else path

    def path(self) -> Path:
        """Return the folder's present name, or `link` if this machine knows none."""
        if self._is_at(self._named):
            return self._named
        renamed = Path(os.path.realpath(self.link))
        return renamed if self._is_at(renamed) else self.link

    def is_deleted(self) -> bool:
        try:
            return os.fstat(self._descriptor).st_nlink == 0
        except OSError:  # NFS's stale handle
            return True

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise `DiskFull` in place of any error that comes of having no room for `path`."""
    try:
        yield
    except Exception as error:
        full = disk_full(error, os.path.realpath(path))
        if full:
            raise full from error
        raise


def partial_beside(path: Path) -> Path:
    """Return a new hidden name for what is about to become `path`, or has ceased to be it."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename: after any failure, `path` is what it was before."""
    name = partial_beside(path).name
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = HeldFolder(path.parent)  # a long write must outlast a renaming
        try:
            with (folder.path() / name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            place = folder.path()
            (place / name).replace(place / path.name)
        finally:
            with suppress(OSError):  # gone once renamed; and no error here may hide the first one
                (folder.path() / name).unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def sync_folder(path: Path) -> None:
    """Make the names in a folder outlast a crash, on those file systems that can be asked to."""
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. No half of a folder is ever seen under its name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # Not after its own name, which would grow at each try to clear a folder that cannot be deleted.
    doomed = partial_beside(path.with_name("removed"))
    with suppress(FileNotFoundError):
        path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)  # NFS keeps the files that are open; a later job clears them


def link_tree(source: Path, target: Path) -> None:
    """Make `target` hard links to a file or to a folder's files, whole or not at all."""
    _replace_tree(source, target, os.link)


def copy_tree(source: Path, target: Path) -> None:
    """Make `target` a copy of a file or a folder, whole or not at all."""
    _replace_tree(source, target, _copy_file)


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic(target) as copy:
        shutil.copyfileobj(original, copy)


def _replace_tree(source: Path, target: Path, place: Callable[[Path, Path], None]) -> None:
    def mirror(original: Path, new: Path) -> None:  # `shutil.copytree` would turn the errors into text
        if not original.is_dir():
            place(original, new)
            return
        new.mkdir()
        for child in original.iterdir():
            mirror(child, new / child.name)

    partial = partial_beside(target)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            mirror(source, partial)
            remove(target)
            partial.rename(target)
        finally:
            remove(partial)


def unused(path: Path) -> Path:
    """Return `path`, or if that is taken the first free one of `path-2`, `path-3` and so on."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def cache_dir(kind: str) -> Path:
    """Return the folder for what all nodes and jobs share: `$SCORESTEER_CACHE/kind`, or the user's cache."""
    folder = Path(os.environ.get("SCORESTEER_CACHE") or platformdirs.user_cache_dir("scoresteer")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def local_cache_dir(kind: str, room: int = 0) -> Path:
    """Return the folder for what one node keeps for itself, and may lose when its job ends.

    That is `$SCORESTEER_LOCAL_CACHE/kind`. By default it is, in a SLURM job, a temporary folder on a disk of
    the node that has `room` bytes free. With no such disk, or outside SLURM, it is `cache_dir(kind)`.
    """
    root = os.environ.get("SCORESTEER_LOCAL_CACHE") or _node_scratch(room)
    if not root:
        return cache_dir(kind)
    folder = Path(root) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _node_scratch(room: int) -> Path | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    for parent in filter(None, (os.environ.get("SLURM_TMPDIR"), os.environ.get("TMPDIR"), "/tmp")):
        folder = Path(parent) / f"scoresteer-{os.getuid()}"
        with suppress(OSError):
            if _is_on_own_disk(folder.parent) and shutil.disk_usage(parent).free >= room:
                folder.mkdir(mode=0o700, exist_ok=True)
                if _is_private(folder):
                    return folder
    return None


def _is_on_own_disk(path: Path) -> bool:
    """Return whether a block device holds `path`. A /tmp in memory would count against the job's limit."""
    return os.major(path.stat().st_dev) != 0


def _is_private(folder: Path) -> bool:
    """Return whether the folder is ours alone. Anyone can make a folder or a link of its name in /tmp."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
