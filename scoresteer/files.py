"""Files that are either whole or absent, and the folder for what can be computed again."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename: after any failure, `path` is what it was before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def cache_dir(kind: str) -> Path:
    """`$SCORESTEER_CACHE/kind`, by default under the user's cache folder."""
    folder = Path(os.environ.get("SCORESTEER_CACHE") or platformdirs.user_cache_dir("scoresteer")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder
