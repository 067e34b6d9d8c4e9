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
from typing import IO, cast

from scoresteer.datamodules.samples.names import is_litter
from scoresteer.datamodules.samples.unreadable import MAX_MEMBER_BYTES
from scoresteer.datamodules.sources.items import File
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.terminal import printable

Tree = dict[str, File]
MAX_INFLATION = 200  # Even sparse masks as bitmaps stay below it.
_ZIP_UTF8_FLAG = 0x800


def folder_tree(root: Path) -> Tree:
    """Return the files under a folder. Links are followed, except back into a folder that holds them."""
    tree = {}
    pending = [("", str(root), frozenset[str]())]
    while pending:
        prefix, folder, ancestors = pending.pop()
        real_path = os.path.realpath(folder)
        if real_path in ancestors:
            continue
        for entry in os.scandir(folder):
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                pending.append((f"{prefix}{entry.name}/", entry.path, ancestors | {real_path}))
            else:
                tree[prefix + entry.name] = File(printable(entry.path), entry.path)
    return tree


def file_beside(table: Path, name: str) -> File:
    """Return the file on disk that a table names."""
    path = table.parent / name
    if not name.isascii() and not path.exists():  # macOS writes the accents of file names as separate marks.
        spellings = (table.parent / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        path = next((spelling for spelling in spellings if spelling.exists()), path)
    return File(printable(str(path)), str(path))


def _relative(name: str) -> str:
    """Return a member's name with forward slashes, and with nothing that leads out of its archive."""
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def zip_tree(path: Path) -> Tree:
    """Return the files in a zip archive."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    tree = {}
    for member in members:
        name = _zip_name(member)
        if not is_litter(_relative(name)):
            tree[_relative(name)] = File(printable(f"{name} in {path}"), str(path), member.filename)
    return tree


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS and Linux write UTF-8 without the flag that says so."""
    if member.flag_bits & _ZIP_UTF8_FLAG:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def tar_tree(path: Path) -> tuple[Tree, IO[bytes] | None]:
    """Return the files in a tar archive, and the spool that they point into if it is compressed.

    A compressed tar has no random access, so its members go into that temporary file. It lasts while it
    is held.
    """
    try:
        with tarfile.open(path) as tar:
            spool = None
            if not isinstance(tar.fileobj, io.BufferedReader):
                # Not in /tmp, which is often memory on a cluster.
                spool = tempfile.NamedTemporaryFile(dir=cache_dir("spool"))  # noqa: SIM115
            tree = _tar_members(tar, spool, path)
            # tarfile stops quietly at a cut between members.
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it does not end in empty blocks")
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"The archive {path} is truncated or damaged ({error}). Copy it again.") from None
    return tree, spool


def _tar_members(tar: tarfile.TarFile, spool: IO[bytes] | None, path: Path) -> Tree:
    tree: Tree = {}
    for member in tar:
        name = _relative(member.name)
        if member.islnk() and _relative(member.linkname) in tree:
            tree[name] = tree[_relative(member.linkname)]
        elif member.isfile() and not member.issparse() and not is_litter(name):
            shown = printable(f"{name} in {path}")
            if spool is None:
                tree[name] = File(shown, str(path), (member.offset_data, member.size))
            else:
                tree[name] = File(shown, spool.name, (_append(spool, tar, member, path), member.size))
    return tree


def _append(spool: IO[bytes], tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> int:
    """Copy the member to the end of `spool`, and return its offset there."""
    offset = spool.tell()
    limit = max(MAX_MEMBER_BYTES, MAX_INFLATION * path.stat().st_size)
    # The header tells of a bomb before anything is inflated.
    if member.size > MAX_MEMBER_BYTES or offset + member.size > limit:
        raise UserError(
            f"{printable(member.name)} in {path} passes the limit of {MAX_MEMBER_BYTES:,} bytes for a "
            f"member, or of {limit:,} for this archive. If the archive is sound, decompress it first."
        )
    shutil.copyfileobj(cast(IO[bytes], tar.extractfile(member)), spool)
    spool.flush()
    return offset
