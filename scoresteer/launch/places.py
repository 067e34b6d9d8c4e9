"""The folders that an export needs but does not hold. It gives their names, and never their owner's paths.

Such a folder is looked for where it was, which only the owner's own state folder records, and then beside
the export.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from scoresteer.files import write_text


def _entries(index: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    yield from ((index["config"], "base"), (index["config"].get("ip_adapter", {}), "encoder"))
    yield from ((index["signature"], "autoencoder"), (index["signature"], "text_encoder"))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _record(tag: str) -> Path:
    return platformdirs.user_state_path("scoresteer") / "places" / _hash(tag)


def hide(index: dict[str, Any]) -> None:
    """Replace each absolute path in an export's index by `../NAME`."""
    for section, key in _entries(index):
        if (path := Path(str(section.get(key)))).is_absolute():
            section[key], index.setdefault("places", {})[key] = f"../{path.name}", _hash(str(path))
            write_text(_record(index["places"][key]), str(path))


def restore(index: dict[str, Any], folder: Path) -> None:
    """Make the paths in the index of the export in `folder` absolute again."""
    for section, key in _entries(index):
        if str(section.get(key)).startswith(("./", "../")):
            record = _record(str(index.get("places", {}).get(key)))
            known = record.exists() and Path(record.read_text("utf-8")).exists()
            section[key] = record.read_text("utf-8") if known else str((folder / section[key]).resolve())
