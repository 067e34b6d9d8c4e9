"""What a job's config names on disk, checked before torch is imported."""

import os
import re
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.jobs.resume import check_trainable
from scoresteer.launch import processes
from scoresteer.launch.config import build_config, read_keys
from scoresteer.launch.slurm import setup_lines
from scoresteer.records import contents
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.data import BUNDLED
from scoresteer.settings.finetuning import NO_DATA
from scoresteer.settings.model import Architecture

BYTES_PER_WEIGHT = 4


def ready(config: Config, run: Run) -> Config:
    """Return the `checked` config of a job that trains here and now, having kept its setup lines."""
    config = checked(config, run)
    if processes.rank() == 0:
        check_trainable(run, config)  # nothing is written to a folder that would be refused
        setup_lines.keep_from_training(run, config)
    return config


def checked(config: Config, run: Run) -> Config:
    """Return the config of a job that the user asked for, with its own network trusted and pinned."""
    assert config.data is not None
    for key in ("path", "validation"):
        _check_exists(key, getattr(config.data, key))
    if config.data.is_arrays:
        config = _for_arrays(config)
    if config.model.network:
        return _with_network(config, run, config.model.network)
    if config.task == "dsm":
        _check_fits(config.model)
    return config


def _check_fits(model: Architecture) -> None:
    """The network is built on the host first, where the system would kill the process without a word."""
    needed = BYTES_PER_WEIGHT * getattr(model, model.backbone).weights
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise UserError(
            f"The weights of model.{model.backbone} take about {needed / 1e9:,.0f} GB, and this machine "
            f"has {memory / 1e9:,.0f} GB of memory. Make the model smaller, or use a larger machine."
        )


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
    return config.model_copy(update={"evaluation": config.evaluation.model_copy(update={"every": 0})})


def _with_network(config: Config, run: Run, network: str) -> Config:
    """The code is the file as it now is, unless the run's own config asks for the code that it began with."""
    if (run.path / trusted.KEPT).exists() and not run.identity.exists():
        raise UserError(
            f"{run.path} holds a {trusted.KEPT} that a run would overwrite. Choose another --out."
        )
    started, asked = bool(run.checkpoints()), config.model
    own = Config(**run.describe()["config"]).model if started else None
    if not started and contents.is_ours(run.frozen):
        own = build_config(read_keys(str(run.frozen))).model
    if own and (own.network, own.digest) == (network, asked.digest):
        if not Path(network.rpartition(":")[0]).exists() or trusted.digest_of(network) != own.digest:
            trusted.checked(network, own.digest, run.path)
            return config
    elif own and started:
        if trusted.digest_of(network) != own.digest:
            raise UserError(
                f"{network} is not the code that this run began with. To go on with that, train with "
                f"{run.config}; for this code, choose a new --out."
            )
        asked = asked.model_copy(update={"network": own.network})  # the same code, wherever it now lies
    elif asked.digest not in (None, trusted.digest_of(network)):
        raise UserError(
            f"{network} is not the code of model.digest. Set model.digest=null to train it, or name the "
            f"{trusted.KEPT} of the run that this config came from."
        )
    return config.model_copy(update={"model": asked.model_copy(update={"digest": trusted.trust(network)})})
