"""The user's own files that a file of code imports."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from scoresteer.networks.weights import short_hash

INSTALLED = {"site-packages", "dist-packages"}


def imports_digest(file: Path) -> str:
    """Return a hash of the user's own modules that the file's import statements name, directly or not."""
    return short_hash(sorted((name, path.read_bytes()) for name, path in own_imports(file).items()))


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
