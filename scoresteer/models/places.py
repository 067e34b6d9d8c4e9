"""The folders that an export needs but does not hold. It gives their names, and never their owner's paths.

Such a folder is looked for where it was, which only the owner's own state folder records, and then beside
the export.
"""

import hashlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from scoresteer.files import write_text


def _entries(index: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    yield from ((index["config"], "base"), (index["config"].get("ip_adapter", {}), "encoder"))
    yield from ((index["signature"], "autoencoder"), (index["signature"], "text_encoder"))


def _record(tag: str) -> Path:
    """The tag is hashed, as it may come from a stranger's export."""
    return platformdirs.user_state_path("scoresteer") / "places" / hashlib.sha256(tag.encode()).hexdigest()


def hide(index: dict[str, Any], depth: int) -> None:
    """Replace each absolute path in the index by `../NAME`, with one `../` more for each export around it."""
    for section, key in _entries(index):
        if (path := Path(str(section.get(key)))).is_absolute():
            component = key != "base" and (path.parent / "model_index.json").exists()
            section[key] = "../" * depth + "/".join(path.parts[-1 - component :])
            index.setdefault("places", {})[key] = tag = secrets.token_hex(16)
            write_text(_record(tag), str(path))


def named(index: dict[str, Any]) -> list[str]:
    """The names that `hide` has left."""
    return [section[key] for section, key in _entries(index) if key in index.get("places", {})]


def restore(index: dict[str, Any], folder: Path) -> None:
    """Make the paths in the index of the export in `folder` absolute again."""
    for section, key in _entries(index):
        if str(section.get(key)).startswith(("./", "../")):
            record = _record(str(index.get("places", {}).get(key)))
            known = record.exists() and Path(record.read_text("utf-8")).exists()
            section[key] = record.read_text("utf-8") if known else str((folder / section[key]).resolve())
