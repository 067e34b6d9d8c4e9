"""The frozen base of an adapter: pinned when training starts, and verified whenever it is opened."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from scoresteer.errors import UserError
from scoresteer.launch.config import Config
from scoresteer.launch.loading import Opened, open_model
from scoresteer.networks.weights import digest
from scoresteer.records.run import Run


def _kept(run: Run, step: int) -> Path:
    """A hard link to a checkpoint that something was adapted from. It outlasts the run's pruning."""
    return run.path / "adapted" / run.checkpoint(step).name


def source(config: Config) -> tuple[str, int | None]:
    """The name and step under which the pinned base opens."""
    run, step = Run(str(config.base)), config.base_step
    if step is None or not run.identity.exists():
        return str(config.base), None
    if step not in run.checkpoints() and _kept(run, step).exists():
        return str(_kept(run, step)), None
    return str(config.base), step


def verify(config: Config, base: nn.Module, name: str | None) -> str:
    """The base's digest, which must be the one that the config pins."""
    if config.base_digest not in (None, found := digest(base.state_dict())):
        raise UserError(
            f"{name} is not the base that this adapter was trained on: its weights have the digest {found}, "
            f"not {config.base_digest}. Put that base back, or give it as MODEL with --adapter."
        )
    return found


def open_base(config: Config) -> tuple[Opened, str]:
    """The base on the CPU, and its digest."""
    try:
        opened = open_model(*source(config), torch.device("cpu"))
    except UserError as error:
        moved = " If it has moved, give it as MODEL with --adapter, or resume with base=PATH."
        raise UserError(f"base: {error}{moved if config.base_digest else ''}") from error
    return opened, verify(config, opened.model, config.base)


def pin(config: Config, run: Run) -> tuple[Config, nn.Module]:
    """The config with `base_step` and `base_digest`, the run's own if it resumes; and that base."""
    if run.identity.exists() and run.checkpoints():
        earlier = run.describe()["config"]
        unset = [key for key in ("base_step", "base_digest") if getattr(config, key) is None]
        config = config.model_copy(update={key: earlier.get(key) for key in unset})
    opened, found = open_base(config)
    if opened.run:
        with suppress(OSError):  # it is kept already, or the folder is someone else's
            _kept(opened.run, opened.step).parent.mkdir(exist_ok=True)
            _kept(opened.run, opened.step).hardlink_to(opened.run.checkpoint(opened.step))
    step = opened.step if opened.run else config.base_step
    return config.model_copy(update={"base_step": step, "base_digest": found}), opened.model
