"""A list of values for a key, as one run per value."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from scoresteer.errors import UserError
from scoresteer.launch.config import Config, build_config
from scoresteer.launch.slurm import plain_name

MOST_RUNS = 1000  # SLURM's default limit on an array


def expand(keys: dict[str, Any], out: Path, typed: Collection[str] = ()) -> dict[Path, Config]:
    """The folder and config of each run: every combination of the swept keys, or `out` alone.

    A network's own arguments have no known types, so only a list `typed` as an override sweeps one.
    """
    able = (key for key in keys if key in typed or not key.startswith("model.arguments."))
    swept = {key: keys[key] for key in able if _is_swept(key, keys[key])}
    if not swept:
        return {out: build_config(keys)}
    for key, values in swept.items():
        if key.startswith("slurm.") or key in ("trainer.devices", "trainer.num_nodes"):
            raise UserError(
                f"{key} cannot be swept: the jobs of an array share their resources. Submit each."
            )
        if not values:
            raise UserError(f"{key}=[] has no values to sweep.")
    if (count := math.prod(map(len, swept.values()))) > MOST_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MOST_RUNS:,}. Split it.")
    runs = {}
    for index, values in enumerate(itertools.product(*swept.values())):
        chosen = dict(zip(swept, values, strict=True))
        name = "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in chosen.items())
        runs[out / plain_name(f"{index:03d}-{name}")] = build_config(keys | chosen)
    return runs


def _is_swept(key: str, values: Any) -> bool:
    """A list is a sweep, unless the key itself takes a list; then a list of lists is one."""
    if not isinstance(values, list):
        return False
    return not _takes_list(key) or (bool(values) and all(isinstance(value, list) for value in values))


def _takes_list(key: str) -> bool:
    schema = Config.model_json_schema()
    options = [schema]
    for name in key.split("."):
        fields = [option["properties"][name] for option in options if name in option.get("properties", {})]
        options = [option for field in fields for option in field.get("anyOf", [field])]
        options = [schema["$defs"][o["$ref"].rpartition("/")[2]] if "$ref" in o else o for o in options]
    return any(option.get("type") == "array" for option in options)
