"""The files of a folder, a zip or a tar, by relative name."""

import io
import lzma
import os
import shutil
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import Any

from scoresteer.datamodules.samples.unreadable import MAX_MEMBER_BYTES
from scoresteer.datamodules.sources.items import File
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.terminal import printable

Tree = dict[str, File]
MAX_INFLATION = 200  # Even sparse masks as bitmaps stay below it.
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def is_litter(name: str) -> bool:
    """Hidden files, and what file managers leave behind."""
    parts = (part for part in name.lower().split("/") if part not in (".", ".."))
    return any(part.startswith(".") or part in _LITTER for part in parts)


def folder_tree(root: Path) -> Tree:
    """Links are followed, except back into a folder that holds them."""
    tree, folders = {}, [("", str(root), frozenset[str]())]
    while folders:
        prefix, folder, above = folders.pop()
        if (real := os.path.realpath(folder)) in above:
            continue
        for entry in os.scandir(folder):
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                folders.append((f"{prefix}{entry.name}/", entry.path, above | {real}))
            else:
                tree[prefix + entry.name] = File(printable(entry.path), entry.path)
    return tree


def beside(table: Path, name: str) -> File:
    """The file on disk that a table names. macOS writes the accents of file names as separate marks."""
    path = table.parent / name
    if not name.isascii() and not path.exists():
        forms = (table.parent / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        path = next((form for form in forms if form.exists()), path)
    return File(printable(str(path)), str(path))


def _inside(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def zip_tree(path: Path) -> Tree:
    with zipfile.ZipFile(path) as archive:
        # macOS and Linux write UTF-8 names without the flag that says so.
        members = {
            member.filename if member.flag_bits & 0x800 else _unflagged(member.filename): member.filename
            for member in archive.infolist()
            if not member.is_dir()
        }
    files = {
        _inside(name): File(printable(f"{name} in {path}"), str(path), member)
        for name, member in members.items()
    }
    return {name: file for name, file in files.items() if not is_litter(name)}


def _unflagged(name: str) -> str:
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def tar_tree(path: Path, keep: list[Any]) -> Tree:
    """A compressed tar has no random access, so its members go into one temporary file, held by `keep`."""
    tree: Tree = {}
    try:
        with tarfile.open(path) as tar:
            if compressed := not isinstance(tar.fileobj, io.BufferedReader):
                # Not in /tmp, which is often memory on a cluster.
                keep.append(spool := tempfile.NamedTemporaryFile(dir=cache_dir("spool")))  # noqa: SIM115
            for member in tar:
                name = _inside(member.name)
                if member.islnk() and _inside(member.linkname) in tree:
                    tree[name] = tree[_inside(member.linkname)]
                elif member.isfile() and not member.issparse() and not is_litter(name):
                    place, at = (
                        _spooled(tar, member, spool, path) if compressed else (path, member.offset_data)
                    )
                    tree[name] = File(printable(f"{name} in {path}"), str(place), (at, member.size))
            if tar.fileobj.read(512) != bytes(512):  # tarfile stops quietly at a cut between members.
                raise EOFError("it does not end in empty blocks")
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"The archive {path} is truncated or damaged ({error}). Copy it again.") from None
    return tree


def _spooled(tar: Any, member: tarfile.TarInfo, spool: Any, path: Path) -> tuple[str, int]:
    """Copy the member to the end of `spool`. Its header tells of a bomb before anything is inflated."""
    at, most = spool.tell(), max(MAX_MEMBER_BYTES, MAX_INFLATION * path.stat().st_size)
    if member.size > MAX_MEMBER_BYTES or at + member.size > most:
        raise UserError(
            f"{printable(member.name)} in {path} passes the limit of {MAX_MEMBER_BYTES:,} bytes for a "
            f"member, or of {most:,} for this archive. If the archive is sound, decompress it first."
        )
    shutil.copyfileobj(tar.extractfile(member), spool)
    spool.flush()
    return spool.name, at
