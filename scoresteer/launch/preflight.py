"""What a job's config names on disk, checked before torch is imported."""

import logging
import re
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.launch.config import BUNDLED, Config
from scoresteer.records.run import Run
from scoresteer.settings.finetuning import NO_DATA

log = logging.getLogger(__name__)


def ready(config: Config, run: Run) -> Config:
    """The config of a job that the user asked for, with its own network trusted and pinned."""
    assert config.data is not None
    for key in ("path", "validation"):
        _check_exists(key, getattr(config.data, key))
    if config.data.is_arrays:
        config = _for_arrays(config)
    if config.model.network:
        return _with_network(config, run, config.model.network)
    if config.model.arguments:
        raise UserError("model.arguments are for a network of your own. Set model.network=file.py:Class too.")
    return config


def _check_exists(key: str, path: str | None) -> None:
    """URLs and patterns are left to the data module."""
    if path in (None, BUNDLED, NO_DATA) or re.search(r"://|^pipe:|[*?{\[]", str(path)):
        return
    if not Path(str(path)).exists():
        raise UserError(f"The data {path} does not exist. Check data.{key}, or run `scoresteer pack`.")


def _for_arrays(config: Config) -> Config:
    if config.task != "dsm":
        raise UserError(
            f"The task {config.task!r} trains on shards of images, and data.path names arrays. Steer a model "
            "of arrays with `sample --method` and a reward, or train this objective from Python."
        )
    if config.evaluation.every and "every" in config.evaluation.model_fields_set:
        log.warning("The guidance grid scores images, so evaluation.every is 0 for this data.")
    return config.model_copy(update={"evaluation": config.evaluation.model_copy(update={"every": 0})})


def _with_network(config: Config, run: Run, network: str) -> Config:
    """A config with a digest, as a run's own has, keeps that version of the code whatever the file is now."""
    if config.task != "dsm":
        raise UserError(f"The task {config.task!r} takes its network from `base`. Leave out model.network.")
    digest = config.model.digest
    if not trusted.is_trusted(network, digest):
        digest = trusted.trust(network)
    earlier = run.describe()["config"]["model"].get("digest") if run.checkpoints() else None
    if {config.model.digest, earlier} - {None, digest}:
        raise UserError(
            f"{network} has changed since this run began. To go on with the code that it had, train with "
            f"the run's own config.yaml; for the new code, choose a new --out and set model.digest=null."
        )
    return config.model_copy(update={"model": config.model.model_copy(update={"digest": digest})})
