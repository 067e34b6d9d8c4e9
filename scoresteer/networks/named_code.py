"""Loading the `file.py:name` that a user has typed, such as a guidance rule or a metric."""

from collections.abc import Callable

from scoresteer import ranks, trusted
from scoresteer.networks.imports import check_imports_are_current, load_trusted, running_digest
from scoresteer.networks.weights import short_hash


def load_named(code: str) -> tuple[Callable[..., object], str]:
    """Trust the file. Return what it defines, and a hash of it and its imports. All ranks must call it."""
    own_digest = ranks.leading(lambda: trusted.trust(code))
    digest = ranks.first(lambda: own_digest)  # all ranks run the same copy, even if the file is being edited
    defined = load_trusted(code, digest)
    copy = trusted.checked(code, digest)
    check_imports_are_current(copy)  # the file runs once in a process, so reloading a module would not help
    return defined, short_hash(digest, ranks.first(lambda: running_digest(copy)))
