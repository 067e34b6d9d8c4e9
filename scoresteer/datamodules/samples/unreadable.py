"""Unreadable samples: skipped, named and counted, up to a budget."""

import logging

from scoresteer.errors import UserError
from scoresteer.terminal import printable

Causes = dict[str, str]  # By a sample's name, why it cannot be read.
MAX_MEMBER_BYTES = 2**30
log = logging.getLogger(__name__)


class BadSample(UserError):
    """One sample cannot be read. The message is the cause alone; whoever catches it knows the name."""


def check_size(size: int) -> None:
    """Refuse a file or member of this many bytes, if that is past the limit."""
    if size > MAX_MEMBER_BYTES:
        raise BadSample(f"its {size:,} bytes pass the limit of {MAX_MEMBER_BYTES:,}")


class Budget:
    """Counts distinct unreadable samples, and stops the job past a limit.

    Args:
        count: The number of samples in all.
        limit: How many may be unreadable. By default 1% of `count`, and at least 10.
        setting: The key or option that raises the limit, for the message.
    """

    def __init__(self, count: int, limit: int | None, setting: str) -> None:
        self.limit = max(10, count // 100) if limit is None else limit
        self.setting = setting
        self.causes: Causes = {}

    def spend(self, causes: Causes) -> None:
        """Warn of each sample that is new, and raise a `UserError` past the limit."""
        for name, cause in causes.items():
            name = printable(name)
            cause = printable(cause)
            if name in self.causes:
                continue
            self.causes[name] = cause
            if len(self.causes) > self.limit:
                raise UserError(
                    f"More than {self.limit} samples cannot be read. The last is {name}: {cause}. "
                    f"Mend or remove them, or raise {self.setting}."
                )
            log.warning("Skipped %s: %s (%d of %d allowed).", name, cause, len(self.causes), self.limit)
