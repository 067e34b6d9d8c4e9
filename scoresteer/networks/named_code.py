"""Loading the `file.py:name` that a user has typed, such as a guidance rule or a metric."""

from collections.abc import Callable
from pathlib import Path

from scoresteer import ranks, trusted
from scoresteer.errors import UserError
from scoresteer.networks.imports import imports_digest, own_imports
from scoresteer.networks.weights import short_hash

_first_read: dict[Path, bytes] = {}  # the user's modules, as they were when this process imported them


def load_named(code: str) -> tuple[Callable[..., object], str]:
    """Trust the file. Return what it defines, and a hash of it and its imports. All ranks must call it."""
    own_digest = ranks.leading(lambda: trusted.trust(code))
    digest = ranks.first(lambda: own_digest)  # all ranks run the same copy, even if the file is being edited
    defined = trusted.load(code, digest)
    copy = trusted.checked(code, digest)
    _check_imports_are_current(copy)
    return defined, short_hash(digest, imports_digest(copy))


def _check_imports_are_current(file: Path) -> None:
    """Refuse an edited module. Python would run the old one, and its figures be stored as the new one's."""
    for path in own_imports(file).values():
        source = path.read_bytes()
        if _first_read.setdefault(path, source) != source:
            raise UserError(f"{path} has been edited since this process imported it. Restart Python.")
