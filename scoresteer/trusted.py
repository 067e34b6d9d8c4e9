"""Code that the user chose to run: networks of their own, and lines of job scripts.

A stored model names its network by a digest, and only the trusted copy with that digest runs.
"""

import hashlib
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from scoresteer.errors import UserError, suggest
from scoresteer.files import atomic

KEPT = "network.py"  # the copy in a run or an export, for its reader


def _parts(network: str) -> tuple[Path, str]:
    file, _, name = network.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise UserError(f"{network!r} names no network. Write file.py:Class.")
    return Path(file).expanduser(), name


def _digest(source: bytes, name: str) -> str:
    """It covers the name, so that a stored model cannot call anything else that the file defines."""
    return hashlib.sha256(f"{name}:".encode() + source.replace(b"\r\n", b"\n")).hexdigest()[:32]


def _folder() -> Path:
    """Not in the cache, which a group may share."""
    return platformdirs.user_state_path("scoresteer") / "trusted"


def _copy(digest: str) -> Path:
    return _folder() / f"{digest}.py"


def _is_trusted(network: str, digest: str | None) -> bool:
    copy = _copy(str(digest))
    return copy.is_file() and _digest(copy.read_bytes(), _parts(network)[1]) == digest


def _source(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"The network file {path} does not exist. Check its path.")
    return path.read_bytes()


def digest_of(network: str) -> str:
    path, name = _parts(network)
    return _digest(_source(path), name)


def trust(network: str) -> str:
    """Let the models that were trained with `file.py:Class`, as it now is, run it. Returns its digest."""
    path, name = _parts(network)
    if not _is_trusted(network, digest := _digest(source := _source(path), name)):
        with atomic(_copy(digest)) as file:
            file.write(source)
    return digest


def checked(network: str, digest: str | None, folder: Path = Path("FOLDER")) -> Path:
    """The trusted copy. `folder` is the run or export, where that is known."""
    if not _is_trusted(network, digest):
        raise UserError(
            f"This model's network is Python code that you have not trusted. Read {KEPT} in its run or "
            f"export, and if it is safe run `scoresteer trust {folder / KEPT}:{_parts(network)[1]}`."
        )
    return _copy(str(digest))


def load(network: str, digest: str | None) -> Any:
    """What `file.py:name` defined when it had this digest. The file itself is never read."""
    copy, (path, name), module = checked(network, digest), _parts(network), f"scoresteer_network_{digest}"
    if module not in sys.modules:  # registered, as dataclasses and torch.compile look modules up by name
        spec: Any = importlib.util.spec_from_file_location(module, copy)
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


def keep(model: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Copy the code of a config's `model` section, if any, to `folder`. Returns a section that names it."""
    if not (network := model.get("network")):
        return model
    source = checked(network, model["digest"]).read_bytes()
    with atomic(folder / KEPT) as file:
        file.write(source)
    return model | {"network": f"{KEPT}:{_parts(network)[1]}"}


def _marker(lines: Sequence[str]) -> Path:
    """An empty file, as the lines may hold tokens."""
    return _folder() / f"{hashlib.sha256(json.dumps(list(lines)).encode()).hexdigest()}.lines"


def trust_lines(lines: Sequence[str]) -> None:
    """Let this user's job scripts hold exactly these lines, from whichever run they come."""
    if lines:
        _folder().mkdir(parents=True, exist_ok=True)
        _marker(lines).touch()


def are_trusted(lines: Sequence[str]) -> bool:
    return not lines or _marker(lines).is_file()
