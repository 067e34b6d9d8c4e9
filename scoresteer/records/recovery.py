"""What a run's other files say when its run.json cannot."""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from scoresteer.errors import Damaged
from scoresteer.records import checkpoint_index, contents
from scoresteer.records.schemas import CheckpointHeader, Identity
from scoresteer.settings.data import OPERATIONAL
from scoresteer.settings.job import without_secrets

# What a job after the newest checkpoint may have changed. The rest of config.yaml may have been edited.
JOB_KEYS = ("base", "trainer", "execution", "evaluation", "checkpoint", "wandb", "slurm", "nightly")


def derived_identity(folder: Path, format_version: int) -> Identity | None:
    """Return a run.json made from the newest checkpoint and config.yaml, or None if the folder is no run.

    One file of ours may have been copied into any folder, so it takes two to show a run.
    """
    latest = contents.resolved_config(folder / "config.yaml")
    others = [latest is not None, contents.is_ours(folder / "status.json"), (folder / "run.json").exists()]
    if not any(others):
        return None
    header = _newest_header(folder)
    if sum(others) + (header is not None) < 2:
        return None
    known: Identity
    if header is not None:
        config = _updated(header["config"], latest) if latest else header["config"]
        known = {
            "format_version": header["format_version"],
            "signature": header["signature"],
            "has_saved": True,
            **header.get("run", {}),
        }
    elif latest is not None:
        config = latest
        known = {"format_version": format_version}
    else:
        return None
    guessed: Identity = {
        "id": _wandb_id(folder) or secrets.token_hex(4),
        "data": _fingerprint(folder, config),
    }
    return {**guessed, **known, "config": without_secrets(config)}


def _updated(saved: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's config, with the keys that a later job may change taken from config.yaml."""
    data = saved["data"] | {key: latest["data"][key] for key in OPERATIONAL if key in latest["data"]}
    return saved | {key: latest[key] for key in JOB_KEYS if key in latest} | {"data": data}


def _wandb_id(folder: Path) -> str | None:
    """Return the id in the name of W&B's newest folder. Checkpoints of formats 1 and 2 hold none."""
    names = [path.name.removeprefix("offline-") for path in folder.glob("wandb/*run-*")]
    for name in sorted(names, reverse=True):
        match = re.match(r"run-\d+_\d+-([0-9a-f]{8})", name)
        if match:
            return match[1]
    return None


def _fingerprint(folder: Path, config: dict[str, Any]) -> str | None:
    """Return the data's fingerprint, if training scored grids and all results agree on it."""
    references = {result.protocol.reference for result in contents.results(folder) if result.model is None}
    return references.pop() if len(references) == 1 and config["evaluation"].get("every") else None


def has_saved(folder: Path, identity: Identity) -> bool:
    """Return whether the run has ever had a checkpoint. Formats 1 and 2 show that only by its traces."""
    if "has_saved" in identity:
        return bool(identity["has_saved"])
    status = contents.status(folder)
    if status.get("state") in ("stopped", "finished") and status.get("step"):
        return True
    if any(result.model is None for result in contents.results(folder)):
        return True
    config = identity["config"]
    periods = [
        config["checkpoint"]["every"],
        config["checkpoint"]["milestones"],
        config["evaluation"]["every"],
    ]
    reached = max((row["step"] for row in contents.history(folder)), default=0)
    return any(0 < period < reached for period in periods)


def _newest_header(folder: Path) -> CheckpointHeader | None:
    for path in reversed(contents.checkpoint_paths(folder).values()):
        with suppress(Damaged):
            header = checkpoint_index.plain_values(path)
            if {"format_version", "signature"} <= header.keys() and contents.is_resolved(
                header.get("config")
            ):
                return cast(CheckpointHeader, header)
    return None
