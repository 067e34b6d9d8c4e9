"""The frozen base of an adapter or guide: pinned when training starts, and verified whenever it opens."""

import filecmp
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scoresteer.errors import UserError
from scoresteer.files import atomic
from scoresteer.models import pins
from scoresteer.models.loading import EXPORT_INDEX, Opened, open_model
from scoresteer.networks.identity import base_digest
from scoresteer.records.run import Run
from scoresteer.settings.config import Config


def is_ours(name: str) -> bool:
    """Whether it names a run, a checkpoint or an export."""
    path = Path(name).expanduser()
    return Run(name).identity.exists() or (path / EXPORT_INDEX).exists() or path.suffix == ".pt"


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
    """Return the base's digest, which must be the one that the config pins, if it pins any."""
    found = base_digest(base)
    if config.base_digest is None:
        return found
    # Formats 1 and 2 pin the network's weights alone.
    parts = ("weights", "schedule, autoencoder or text encoder")
    for part, pinned, actual in zip(parts, config.base_digest.split("-"), found.split("-"), strict=False):
        if pinned != actual:
            raise UserError(
                f"{name} is not the base that this model was trained on: it differs in its {part}, and has "
                f"the digest {found}, not {config.base_digest}. Put that base back, or give it as MODEL with "
                "--adapter or --guide."
            )
    return config.base_digest


def open_base(config: Config) -> tuple[Opened, str]:
    """The base on the CPU, and its digest."""
    pins.hold_revisions(config)
    try:
        opened = open_model(*source(config), torch.device("cpu"))
    except UserError as error:
        moved = " If it has moved, give it as MODEL with --adapter or --guide, or resume with base=PATH."
        raise UserError(f"base: {error}{moved if config.base_digest else ''}") from error
    return opened, verify(config, opened.model, config.base)


def pin(config: Config, run: Run) -> tuple[Config, nn.Module]:
    """The config with `base_step` and `base_digest`, the run's own if it resumes; and that base."""
    copy = run.path / "base.pt"
    if run.identity.exists() and run.checkpoints():
        earlier = run.describe()["config"]
        unset = [key for key in ("base_step", "base_digest") if getattr(config, key) is None]
        config = config.model_copy(update={key: earlier.get(key) for key in unset})
        if earlier.get("base") == str(copy):
            config = config.model_copy(update={"base": str(copy)})
    opened, found = open_base(config)
    pinned: dict[str, Any] = {"base_digest": found}
    if opened.run:
        pinned |= {"base": str(_keep(opened.run, opened.step, copy)), "base_step": opened.step}
    return config.model_copy(update=pinned), opened.model


def _keep(base: Run, step: int, copy: Path) -> Path:
    """Where the checkpoint stays: in its run, by a link, or in `copy` if that folder takes none."""
    checkpoint, link = base.checkpoint(step), _kept(base, step)
    with suppress(OSError):
        link.parent.mkdir(exist_ok=True)
        link.hardlink_to(checkpoint)
    if link.exists() and filecmp.cmp(link, checkpoint):
        return base.path
    with checkpoint.open("rb") as original, atomic(copy) as file:
        shutil.copyfileobj(original, file)
    return copy
