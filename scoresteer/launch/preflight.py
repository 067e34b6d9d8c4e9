"""What a job's config names on disk, checked before torch is imported."""

import os
import re
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.jobs.resume import check_trainable
from scoresteer.launch import processes
from scoresteer.launch.slurm import setup_lines
from scoresteer.models.tasks import task_of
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
    if "model" in task_of(config).reads and not config.model.network:
        _check_fits(config.model)
    if processes.rank() == 0:
        check_trainable(run, config)  # nothing is written to a folder that would be refused
        setup_lines.keep_from_training(run, config)
    return config


def checked(config: Config, run: Run) -> Config:
    """Return the config of a job that the user asked for, with its own code trusted and pinned."""
    assert config.data is not None
    for key in ("path", "validation"):
        _check_exists(key, getattr(config.data, key))
    if config.data.is_arrays:
        config = _for_arrays(config)
    if config.model.network:
        config = _with_trusted_code(config, run, trusted.NETWORK)
    if trusted.is_code(config.task):
        config = _with_trusted_code(config, run, trusted.OBJECTIVE)
    return config


def _check_fits(model: Architecture) -> None:
    """Refuse a network too large for the host's memory, where building it would get the process killed."""
    needed = BYTES_PER_WEIGHT * model.size.weights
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
    if not task_of(config).takes_arrays:
        raise UserError(
            f"The task {config.task!r} trains on shards of images, and data.path names arrays. Steer a model "
            "of arrays with `sample --method` and a reward, or train this objective from Python."
        )
    return config.with_value("evaluation.every", 0)


def _with_trusted_code(config: Config, run: Run, role: trusted.Role) -> Config:
    """Return the config with the digest of the code that will run, which the user has thereby trusted.

    That is the file as it now is, unless the run's own config asks for the code that it began with.
    """
    code = config.value_of(role.key)
    digest = config.value_of(role.digest_key)
    started = bool(run.checkpoints())
    earlier = _earlier_config(run)
    pinned = earlier and (earlier.value_of(role.key), earlier.value_of(role.digest_key))
    is_runs_own = pinned == (code, digest)
    if is_runs_own and (not trusted.parts(code)[0].exists() or trusted.digest_of(code) != digest):
        trusted.checked(code, digest, role, run.path)
        return config

    found = trusted.digest_of(code)
    if earlier and started:
        if found != earlier.value_of(role.digest_key):
            raise UserError(
                f"{code} is not the code that this run began with. To resume with that, train with "
                f"{run.config}; for this code, choose a new --out."
            )
        # It is the same code, wherever it now lies.
        config = config.with_value(role.key, earlier.value_of(role.key))
    elif digest not in (None, found):
        raise UserError(
            f"{code} is not the code of {role.digest_key}. Set {role.digest_key}=null to train it, or name "
            f"the {role.kept} of the run that this config came from."
        )
    return config.with_value(role.digest_key, trusted.trust(code))


def _earlier_config(run: Run) -> Config | None:
    """Return the config of the run's checkpoints, or else the one that it was submitted with."""
    if run.checkpoints():
        return Config(**run.describe()["config"])
    submitted = contents.resolved_config(run.frozen)
    return Config.given(submitted) if submitted else None
