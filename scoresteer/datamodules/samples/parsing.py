"""The members of a sample that are not images: captions, JSON and arrays."""

import io
import json

import numpy as np
from pydantic import JsonValue

from scoresteer.datamodules.samples.unreadable import BadSample

_PARSE_ERRORS = (ValueError, TypeError, EOFError, MemoryError, OverflowError)


def json_value(data: bytes, key: str) -> JsonValue:
    """Return the value under a dotted key of a JSON document, or None."""
    value = json.loads(data)
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def parse_caption(data: bytes, json_key: str | None = None) -> str:
    """Return the caption in a text file or, with `json_key`, in a JSON document."""
    try:
        caption = str(json_value(data, json_key) or "") if json_key else data.decode("utf-8-sig")
    except _PARSE_ERRORS as error:
        raise BadSample(f"its caption is unreadable ({error})") from None
    return caption.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.


def parse_array(role: str, data: bytes, json_key: str | None = None) -> np.ndarray | None:
    """Return the numbers in a `.npy` file or, with `json_key`, in a JSON document; None if it has none.

    A vector comes as float32. Nothing is unpickled.
    """
    try:
        value = json_value(data, json_key) if json_key else np.load(io.BytesIO(data), allow_pickle=False)
        if value is None:
            return None
        with np.errstate(over="ignore"):
            array = np.atleast_1d(np.asarray(value, np.float32 if role == "vector" else None))
        finite = np.isfinite(array).all()
    except _PARSE_ERRORS as error:
        raise BadSample(f"its {role} is unreadable ({error})") from None
    if not finite:
        raise BadSample(f"its {role} is not finite")
    return array


def npy_bytes(array: np.ndarray) -> bytes:
    """Return the array as a `.npy` file."""
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
