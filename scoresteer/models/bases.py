"""The frozen base of an adapter or guide: pinned when training starts, and verified whenever it opens."""

from contextlib import suppress
from pathlib import Path

from torch import nn

from scoresteer.errors import UserError
from scoresteer.files import copy_tree, link_tree
from scoresteer.networks.identity import base_digest
from scoresteer.records.checkpoint_index import are_same
from scoresteer.records.run import Run
from scoresteer.settings.config import Config


def _kept(run: Run, step: int) -> Path:
    """Return the path of the link to a checkpoint that something was adapted from."""
    return run.path / "adapted" / run.checkpoint(step).name


def source(config: Config) -> tuple[str, int | None]:
    """Return the name and the step under which the pinned base opens."""
    name = str(config.base)
    run = Run(name)
    step = config.base_step
    if step is None or not run.exists():
        return name, None
    if step not in run.checkpoints() and _kept(run, step).exists():
        return str(_kept(run, step)), None
    return name, step


def verify(config: Config, base: nn.Module, name: str | None) -> None:
    """Refuse a base, called `name`, that is not the one which the config pins."""
    if config.base_digest is None:
        return
    found = base_digest(base)
    # Formats 1 and 2 pin the network's weights alone.
    parts = ("weights", "schedule, autoencoder or text encoder")
    for part, pinned, actual in zip(parts, config.base_digest.split("-"), found.split("-"), strict=False):
        if pinned != actual:
            raise UserError(
                f"{name} is not the base that this model was trained on: it differs in its {part}, and has "
                f"the digest {found}, not {config.base_digest}. Put that base back, or give it as MODEL with "
                "--adapter or --guide."
            )


def as_before(config: Config, run: Run) -> Config:
    """Return the config with the run's own `base_step` and `base_digest`, if it resumes and gives none."""
    if not (run.exists() and run.checkpoints()):
        return config
    earlier = run.describe()["config"]
    changes = {key: earlier.get(key) for key in ("base_step", "base_digest") if getattr(config, key) is None}
    if earlier.get("base") == str(run.base_copy):
        changes["base"] = earlier["base"]
    return config.model_copy(update=changes)


def pinned(config: Config, run: Run, base: nn.Module, origin: Run | None, step: int) -> Config:
    """Return the config with the digest of its opened base, and with the `step` of the run it came from."""
    if run.checkpoints() and not config.base_digest:  # a guide of format 1 steers its base's newest weights
        return config
    changes: dict[str, object] = {"base_digest": config.base_digest or base_digest(base)}
    if origin:
        changes |= {"base": str(_keep(origin, step, run.base_copy)), "base_step": step}
    return config.model_copy(update=changes)


def link(base: Run, step: int) -> bool:
    """Keep the run's checkpoint from pruning by a hard link, and return whether its folder allowed that."""
    kept = _kept(base, step)
    with suppress(OSError):
        if not kept.exists():
            link_tree(base.checkpoint(step), kept)
    return are_same(kept, base.checkpoint(step))


def _keep(base: Run, step: int, copy: Path) -> Path:
    """Return where the checkpoint stays: in its own run by a link, or else in `copy`."""
    if link(base, step):
        return base.path
    copy_tree(base.checkpoint(step), copy)
    return copy
