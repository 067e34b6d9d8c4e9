"""Rewards by name. Those built in take images (B, C, H, W) in [-1, 1], of one or three channels."""

import inspect
import runpy
from collections.abc import Callable
from pathlib import Path

from scoresteer.errors import UserError, suggest
from scoresteer.networks.imports import running
from scoresteer.settings.steering import reward_parts
from scoresteer.steering.reward import Reward, as_reward
from scoresteer.steering.rewards.pixels import inpaint, jpeg
from scoresteer.steering.rewards.vision import classifier, similarity

BUILT_IN: dict[str, Callable[..., Reward]] = {
    "classifier": classifier,
    "similarity": similarity,
    "inpaint": inpaint,
    "jpeg": jpeg,
}


def is_whole_name(name: str) -> bool:
    """Return whether the word alone names a built-in reward, as it does for one that takes no arguments."""
    return name in BUILT_IN and not inspect.signature(BUILT_IN[name]).parameters


def load_reward(name: str) -> Reward:
    """Return the reward `file.py:function`, or the built-in one `name` or `name:argument,argument`."""
    _, words, suffix = reward_parts(name)
    if suffix:
        return _from_file(Path(words[0]).expanduser(), suffix.removeprefix(":"))
    kind, _, rest = name.partition(":")
    if kind not in BUILT_IN:
        raise UserError(f"Unknown reward {name!r}. {suggest(kind, BUILT_IN)} Or give file.py:function.")
    arguments = words if rest else []
    signature = inspect.signature(BUILT_IN[kind])
    try:
        signature.bind(*arguments)
    except TypeError:
        parameters = ",".join(signature.parameters).upper()
        usage = f"{kind}:{parameters}" if parameters else kind
        raise UserError(f"The reward {name!r} should be written {usage}.") from None
    reward = BUILT_IN[kind](*arguments)
    reward.name = name
    return reward


def _from_file(path: Path, function: str) -> Reward:
    if not path.is_file():
        raise UserError(f"The reward file {path} does not exist. Check its path.")
    with running(path, path):
        names = runpy.run_path(str(path))
    defined = {name: value for name, value in names.items() if callable(value)}
    if function not in defined:
        raise UserError(f"{path} defines no function {function!r}. {suggest(function, defined)}")
    return as_reward(defined[function])
