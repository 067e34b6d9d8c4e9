"""The user's own files that a file of code imports."""

import ast
import importlib.util
import logging
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.networks.weights import short_hash

log = logging.getLogger(__name__)

INSTALLED = {"site-packages", "dist-packages"}
STARTED = psutil.Process().create_time()

# The user's modules as this process imported them, or None where that cannot be known.
_first_read: dict[Path, bytes | None] = {}


def imports_digest(file: Path) -> str:
    """Return a hash of the user's own modules that the file's import statements name, directly or not."""
    return short_hash(sorted((name, path.read_bytes()) for name, path in own_imports(file).items()))


def running_digest(file: Path) -> str:
    """Return the hash under which to record what the file's imports compute in this process.

    It is `imports_digest`, unless Python may hold an older version of a module. Then it is new at each call,
    so that the results are never taken for those of the present code.
    """
    for path, source in _as_imported(file).items():
        if source != path.read_bytes():
            log.warning(
                "%s has changed since Python started, and an older version may still be running. "
                "These results will not be reused. Restart Python to be sure of the present code.",
                path,
            )
            return short_hash(uuid.uuid4().hex)
    return imports_digest(file)


def check_imports_are_current(file: Path) -> None:
    """Refuse a module that is known to have been edited since this process imported it."""
    for path, source in _as_imported(file).items():
        if source not in (None, path.read_bytes()):
            raise UserError(f"{path} has been edited since this process imported it. Restart Python.")


def load_trusted(
    code: str, digest: str | None, role: trusted.Role = trusted.NETWORK
) -> Callable[..., object]:
    """Return `trusted.load` of `file.py:Name`, run under `running`."""
    with running(trusted.checked(code, digest, role), trusted.parts(code)[0]):
        return trusted.load(code, digest, role)


@contextmanager
def running(file: Path, shown: Path) -> Iterator[None]:
    """Run the user's file inside this block, which notes its modules first and names one that is missing."""
    _as_imported(file)
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{shown} imports {error.name or error}, which Python cannot find. Install it, or add its "
            "folder to PYTHONPATH."
        ) from error


def _as_imported(file: Path) -> dict[Path, bytes | None]:
    """Return the entries of `_first_read` for the file's imports, after adding those that are new."""
    paths = own_imports(file)
    for name, path in paths.items():
        if path not in _first_read:
            may_be_old = name in sys.modules and path.stat().st_ctime > STARTED
            _first_read[path] = None if may_be_old else path.read_bytes()
    return {path: _first_read[path] for path in paths.values()}


def own_imports(file: Path) -> dict[str, Path]:
    """Return the files of the user's own modules that the file imports, by their dotted names."""
    paths: dict[str, Path] = {}
    pending = list(_imported_names(file, package=""))
    while pending:
        name = pending.pop()
        path = None if name in paths else _own_file(name)
        if path:
            paths[name] = path
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            pending += _imported_names(path, package)
    return paths


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield every dotted name that may be a module which the file imports, with its parent packages."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else []):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            parts = name.split(".")
            yield from (".".join(parts[: k + 1]) for k in range(len(parts)))


def _own_file(name: str) -> Path | None:
    """Return the source of a module of the user's own, without importing it. Anything else gives None."""
    top, *rest = name.split(".")
    if top in ("scoresteer", "__main__") or top in sys.stdlib_module_names:
        return None
    spec = importlib.util.find_spec(top)
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.origin and not rest else []
    for folder in spec.submodule_search_locations or ():
        stem = Path(folder, *rest)
        candidates += [stem / "__init__.py", stem.with_name(f"{stem.name}.py")]
    for path in candidates:
        if path.suffix == ".py" and path.is_file() and not INSTALLED & set(path.parts):
            return path
    return None
