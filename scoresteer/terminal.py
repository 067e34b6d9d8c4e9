"""Standard error, for progress, and text that is safe to show. Standard output is kept for results."""

from rich.console import Console

console = Console(stderr=True)  # shared, so that bars stack

_CONTROLS = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"]
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES = {code: f"\\u{code:04x}" for code in (*_REORDERING, *_SURROGATES)}
_ESCAPES |= {code: f"\\x{code:02x}" for code in _CONTROLS}
# Python reads each byte of a file name that is not UTF-8 as 0xDC00 plus that byte.
_ESCAPES |= {0xDC00 + byte: f"\\x{byte:02x}" for byte in range(0x80, 0x100)}


def printable(text: str) -> str:
    r"""Return `text` with what a terminal would obey, or UTF-8 cannot hold, spelt out as in `\x1b`.

    Tabs and line feeds stay. A second call changes nothing.
    """
    return text if text.isprintable() else text.translate(_ESCAPES)
