"""Code that the user chose to run: their networks, objectives and guidance rules, and lines of job scripts.

A stored run names its code by a digest, and only the trusted copy with that digest runs.
"""

import hashlib
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from scoresteer.errors import UserError, suggest
from scoresteer.files import write_bytes


class Role(NamedTuple):
    """A place in the config that takes `file.py:Class`."""

    noun: str
    key: str
    digest_key: str

    @property
    def kept(self) -> str:
        """The name of the copy that a run keeps for its reader."""
        return f"{self.noun}.py"


NETWORK = Role("network", "model.network", "model.digest")
OBJECTIVE = Role("objective", "task", "task_digest")
ROLES = (NETWORK, OBJECTIVE)


def is_code(name: str | None) -> bool:
    """Return whether the name has the form `file.py:Name`."""
    return (name or "").rpartition(":")[0].endswith(".py")


def parts(code: str) -> tuple[Path, str]:
    """Return the file and the name of `file.py:Name`."""
    file, _, name = code.rpartition(":")
    if not (is_code(code) and name.isidentifier()):
        raise UserError(f"{code!r} names no class. Write file.py:Class.")
    return Path(file).expanduser(), name


def _digest(source: bytes, name: str) -> str:
    """It covers the name, so that a stored model cannot call anything else that the file defines."""
    return hashlib.sha256(f"{name}:".encode() + source.replace(b"\r\n", b"\n")).hexdigest()[:32]


def _folder() -> Path:
    """Not in the cache, which a group may share."""
    return platformdirs.user_state_path("scoresteer") / "trusted"


def _copy(digest: str) -> Path:
    return _folder() / f"{digest}.py"


def _is_trusted(code: str, digest: str | None) -> bool:
    copy = _copy(str(digest))
    return copy.is_file() and _digest(copy.read_bytes(), parts(code)[1]) == digest


def _source(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"The file {path} does not exist. Check its path.")
    return path.read_bytes()


def digest_of(code: str) -> str:
    """Return the digest of `file.py:Name` as the file now is."""
    path, name = parts(code)
    return _digest(_source(path), name)


def trust(code: str) -> str:
    """Let stored models and runs that name `file.py:Class`, as it now is, run it. Return its digest."""
    path, name = parts(code)
    source = _source(path)
    digest = _digest(source, name)
    if not _is_trusted(code, digest):
        write_bytes(_copy(digest), source)
    return digest


def checked(code: str, digest: str | None, role: Role = NETWORK, folder: Path = Path("FOLDER")) -> Path:
    """Return the trusted copy of the code. `folder` is the run or export, where that is known."""
    if not _is_trusted(code, digest):
        raise UserError(
            f"This model's {role.noun} is Python code that you have not trusted. Read {role.kept} in its run "
            f"or export, and if it is safe run `scoresteer trust {folder / role.kept}:{parts(code)[1]}`."
        )
    return _copy(str(digest))


def load(code: str, digest: str | None, role: Role = NETWORK) -> Callable[..., object]:
    """Return what `file.py:Name` defined when it had this digest. The file itself is never read."""
    copy = checked(code, digest, role)
    path, name = parts(code)
    module = f"scoresteer_trusted_{digest}"
    if module not in sys.modules:  # registered, as dataclasses and torch.compile look modules up by name
        spec = importlib.util.spec_from_file_location(module, copy)
        assert spec and spec.loader
        sys.modules[module] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module])
        except BaseException:
            del sys.modules[module]
            raise
    defined = {key: value for key, value in vars(sys.modules[module]).items() if callable(value)}
    if name not in defined:
        raise UserError(f"{path} defines no class {name!r}. {suggest(name, defined)}")
    return defined[name]


def keep(code: str, digest: str | None, role: Role, folder: Path) -> None:
    """Copy the trusted code into a run or an export."""
    write_bytes(folder / role.kept, checked(code, digest, role).read_bytes())


def without_path(code: str, role: Role) -> str:
    """Return the name of the code's copy, which tells nothing of its owner's folders."""
    return f"{role.kept}:{parts(code)[1]}"


def _marker(lines: Sequence[str]) -> Path:
    """Return the file whose presence marks the lines as trusted. It is empty, as they may hold tokens."""
    return _folder() / f"{hashlib.sha256(json.dumps(list(lines)).encode()).hexdigest()}.lines"


def trust_lines(lines: Sequence[str]) -> None:
    """Let this user's job scripts hold exactly these lines, from whichever run they come."""
    if lines:
        _folder().mkdir(parents=True, exist_ok=True)
        _marker(lines).touch()


def are_trusted(lines: Sequence[str]) -> bool:
    return not lines or _marker(lines).is_file()
