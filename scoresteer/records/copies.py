"""Telling a copy of a run from a run that was moved: the original of a copy still exists."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from scoresteer.records import contents
from scoresteer.records.schemas import Home, Identity


def home_of(folder: Path) -> Home:
    # A name in another encoding cannot be stored in JSON. Its inode still finds that folder.
    return Home(path=str(folder.resolve()).encode(errors="replace").decode(), inode=folder.stat().st_ino)


def is_copy(folder: Path, identity: Identity) -> bool:
    """Return whether the folder in which this run.json was written is another one, and still has its id."""
    match identity.get("home"):
        case {"path": str(path), "inode": int(inode)}:
            originals = _possible_originals(folder, Path(path), inode)
            return any(_is_twin(folder, other, identity["id"]) for other in originals)
    return False  # formats 1 and 2 recorded no home


def _possible_originals(folder: Path, path: Path, inode: int) -> list[Path]:
    """Return the folder at the recorded path, and any nearby that is the recorded one under a new name."""
    renamed = []
    for parent in {path.parent, folder.resolve().parent}:
        with suppress(OSError), os.scandir(parent) as entries:
            renamed += [Path(entry) for entry in entries if entry.inode() == inode]
    if folder.resolve() in renamed:  # this is the recorded folder, whatever has since taken its name
        return renamed
    return [path, *renamed]


def _is_twin(folder: Path, other: Path, run_id: str) -> bool:
    try:
        if contents.json_object(other / "run.json").get("id") != run_id:
            return False
    except OSError:
        return False
    # Two mounts of one folder can differ in device and inode, but a new file shows through both.
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        return not (other / Path(probe.name).name).exists()
