"""The members of a sample that are not pictures: captions, JSON and arrays."""

import io
import json
from typing import Any

import numpy as np

from scoresteer.datamodules.samples.unreadable import BadSample


def json_value(data: bytes, key: str) -> Any:
    """The value under a dotted key, or None."""
    value = json.loads(data)
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def parse(role: str, data: bytes, json_key: str | None) -> Any:
    """A caption's text or an array's numbers; None if the sample has none. Nothing is unpickled."""
    try:
        if role == "caption":
            caption = str(json_value(data, json_key) or "") if json_key else data.decode("utf-8-sig")
            return caption.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
        value = json_value(data, json_key) if json_key else np.load(io.BytesIO(data), allow_pickle=False)
        if value is None:
            return None
        with np.errstate(over="ignore"):
            array = np.atleast_1d(np.asarray(value, np.float32) if role == "vector" else value)
        finite = np.isfinite(array).all()
    except (ValueError, TypeError, EOFError, MemoryError, OverflowError) as error:
        raise BadSample(f"its {role} is unreadable ({error})") from None
    if not finite:
        raise BadSample(f"its {role} is not finite")
    return array
