"""Unreadable samples: skipped, named and counted, up to a budget."""

import logging

from scoresteer.errors import UserError
from scoresteer.terminal import printable

MAX_MEMBER_BYTES = 2**30
log = logging.getLogger(__name__)


class BadSample(UserError):
    """One sample cannot be read. The message is the cause alone; whoever catches it knows the name."""


def check_size(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise BadSample(f"its {size:,} bytes pass the limit of {MAX_MEMBER_BYTES:,}")


class Budget:
    """Counts distinct bad samples. The default limit is 1% of `count`, and at least 10."""

    def __init__(self, count: int, limit: int | None, key: str) -> None:
        self.limit = max(10, count // 100) if limit is None else limit
        self.key = key
        self.causes: dict[str, str] = {}

    def spend(self, causes: dict[str, str]) -> None:
        for name, cause in causes.items():
            name = printable(name)
            cause = printable(cause)
            if name in self.causes:
                continue
            self.causes[name] = cause
            if len(self.causes) > self.limit:
                raise UserError(
                    f"More than {self.limit} samples cannot be read. The last is {name}: {cause}. "
                    f"Mend or remove them, or raise {self.key}."
                )
            log.warning("Skipped %s: %s (%d of %d allowed).", name, cause, len(self.causes), self.limit)
