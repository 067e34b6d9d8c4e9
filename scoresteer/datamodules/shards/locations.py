"""Where data lies: a local path or a URL."""

import re
from pathlib import Path

from scoresteer.errors import UserError
from scoresteer.terminal import printable


def is_remote(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def shown(location: str) -> str:
    """Return the location for a message: without a URL's user, password and query, which may be secret."""
    if is_remote(location):
        location = re.sub(r"(?<=://)[^/]*@", "", location).partition("?")[0]
    return printable(location)


def locate(path: str) -> str:
    """Return an absolute local path, or a URL."""
    path = path.removeprefix("file://")
    if path.startswith("pipe:") or (is_remote(path) and "::" in path.partition("://")[0]):
        # It is not quoted, as such commands often hold a token.
        raise UserError(
            "The data's path is a command or a chain of protocols. Give a folder, pattern or URL."
        )
    return path.rstrip("/") if is_remote(path) else str(Path(path).expanduser().absolute())
