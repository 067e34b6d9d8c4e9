"""Opening the reward or the trained guide that a method steers by, and telling one from another."""

import hashlib
import os
from pathlib import Path

import torch
from torch import nn

from scoresteer.errors import UserError
from scoresteer.models.loading import Opened, open_model, open_on_every_rank
from scoresteer.networks.identity import model_digest
from scoresteer.networks.imports import running_digest
from scoresteer.networks.predictor import Predictor
from scoresteer.settings.steering import reward_parts
from scoresteer.steering.likelihood import CLEAN_PREDICTOR, Likelihood
from scoresteer.steering.method import GuideKind
from scoresteer.steering.reward import Reward, RewardLike, as_reward
from scoresteer.steering.rewards import is_whole_name, load_reward

RewardSource = str | os.PathLike[str] | RewardLike
GuideSource = str | os.PathLike[str] | nn.Module


def open_reward(source: RewardSource, device: torch.device) -> Reward:
    """Return a function as a reward, what `load_reward` reads, or the likelihood under a predictor."""
    if isinstance(source, Predictor):
        return Likelihood(source).to(device)
    if not isinstance(source, str | os.PathLike):
        return as_reward(source).to(device)
    name = os.fspath(source)
    if ":" in name or is_whole_name(name) or not Path(name).expanduser().exists():
        return load_reward(name).to(device)
    if name.endswith(".py"):
        raise UserError(f"Name the function too: {name}:function.")
    return Likelihood(_checked(open_model(name, None, device), name, CLEAN_PREDICTOR))


def open_guide(source: GuideSource, kind: GuideKind, device: torch.device) -> nn.Module:
    """Return the guide on `device`, or refuse one of another kind. Every rank must call it."""
    if isinstance(source, nn.Module):
        return _checked(Opened(source), "The guide", kind).to(device)
    name = os.fspath(source)
    return _checked(open_on_every_rank(name, None, device), name, kind)


def _checked(opened: Opened, name: str, kind: GuideKind) -> nn.Module:
    if not kind.accepts(opened.model):
        found = f"was trained as `{opened.config.task}`" if opened.config else "is another kind of network"
        raise UserError(f"{name} {found}, and this method needs a `{kind.task}`. Train that preset.")
    return opened.model


def guide_identity(name: str | None, guide: nn.Module, is_reward: bool) -> dict[str, str]:
    """Return the guide's name and a hash of its weights and files, so that no result outlives an edit.

    `name` is None for a guide or a reward that was given in Python.
    """
    sha = hashlib.sha256(model_digest(guide).encode())
    if name is None:
        shown = guide.name if isinstance(guide, Reward) else type(guide).__name__
        return {"by": shown, "digest": sha.hexdigest()[:16]}

    before, words, after = reward_parts(name)
    for word in words:
        path = Path(word).expanduser()
        if is_reward and path.is_file():
            sha.update(path.read_bytes())
            if path.suffix == ".py":
                sha.update(running_digest(path).encode())
    without_folders = ",".join(Path(word).name for word in words)
    return {"by": before + without_folders + after, "digest": sha.hexdigest()[:16]}
