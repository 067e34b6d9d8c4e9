"""A list of values for a key, as one run per value."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path

from scoresteer.errors import UserError
from scoresteer.launch.config import build_config, build_configs
from scoresteer.launch.keys import UNTYPED, Keys
from scoresteer.launch.slurm.commands import plain_name
from scoresteer.settings.config import Config
from scoresteer.settings.section import types_of

MOST_RUNS = 1000  # SLURM's default limit on an array


def expand(keys: Keys, out: Path, typed: Collection[str] = ()) -> dict[Path, Config]:
    """Return the folder and config of each run: every combination of the swept keys, or `out` alone.

    Arguments of the user's code have no known types, so only a list `typed` as an override sweeps one.
    """
    swept = {
        key: values
        for key, values in keys.items()
        if isinstance(values, list)
        and _is_swept(key, values)
        and (key in typed or not key.startswith(UNTYPED))
    }
    if not swept:
        return {out: build_config(keys)}
    for key, values in swept.items():
        if key.startswith("slurm.") or key in ("trainer.devices", "trainer.num_nodes"):
            raise UserError(
                f"{key} cannot be swept: the jobs of an array share their resources. Submit each."
            )
        if not values:
            raise UserError(f"{key}=[] has no values to sweep.")
    count = math.prod(map(len, swept.values()))
    if count > MOST_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MOST_RUNS:,}. Split it.")
    choices = [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]
    folders = [out / _name(index, chosen) for index, chosen in enumerate(choices)]
    return dict(zip(folders, build_configs(keys, choices), strict=True))


def _name(index: int, chosen: dict[str, object]) -> str:
    words = [f"{key.rpartition('.')[2]}={value}" for key, value in chosen.items()]
    return plain_name("-".join([f"{index:03d}", *words]))


def _is_swept(key: str, values: list[object]) -> bool:
    """Return whether a list is a sweep. For a key that itself takes a list, only a list of lists is one."""
    takes_list = types_of(Config, key) & {list, tuple}
    return not takes_list or (bool(values) and all(isinstance(value, list) for value in values))
