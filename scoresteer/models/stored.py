"""Reading one of our models from a run, a checkpoint or an export, without building it."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from scoresteer.errors import UserError
from scoresteer.models import places
from scoresteer.networks import checkpoints
from scoresteer.records import checkpoint_index
from scoresteer.records.ranking import on_own_data
from scoresteer.records.result import Result
from scoresteer.records.reward_checks import last_unhacked_step
from scoresteer.records.run import Run, check_version
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import no_such_average
from scoresteer.settings.model import Signature
from scoresteer.settings.training import EMA

log = logging.getLogger(__name__)

EXPORT_INDEX = "scoresteer.json"
EXPORT_WEIGHTS = "model.safetensors"
Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Stored:
    """A trained model's weights, and all that is needed to build it."""

    config: Config
    signature: Signature
    step: int
    emas: Mapping[float, Weights] = field(repr=False)  # by length, with that of `config.ema.length` first
    results: Sequence[Result] = ()  # those against its own data
    run: Run | None = None

    @property
    def weights(self) -> Weights:
        return next(iter(self.emas.values()))

    def in_memory(self) -> Self:
        """Return this model with every EMA read, for work that may outlast the checkpoint."""
        emas = {
            length: {name: value.clone() for name, value in ema.items()} for length, ema in self.emas.items()
        }
        return replace(self, emas=emas)

    def with_ema(self, length: float | None) -> Self:
        """Return this model with only the EMA of that length, or as it is for None."""
        if length is None:
            return self
        if length not in self.emas:
            raise no_such_average(length, self.emas)
        config = self.config.model_copy(update={"ema": EMA(length=length, others=())})
        return replace(self, config=config, emas={length: self.emas[length]})


def is_ours(name: str | Path) -> bool:
    """Return whether this names a run, a checkpoint or an export."""
    path = Path(name).expanduser()
    has_index = (path / EXPORT_INDEX).exists() or (path / checkpoint_index.NAME).exists()
    return Run(name).exists() or has_index or path.suffix == ".pt"


def read_stored(name: str | Path, step: int | None = None) -> Stored | None:
    """Return the model of a run, checkpoint or export; None for what may be a diffusers folder or hub id.

    Args:
        name: Its path.
        step: A run's checkpoint. By default it is the newest that is sound and shows no reward hacking.
    """
    path = Path(name).expanduser()
    run = Run(name)
    if run.exists():
        return _read_run(run, _before_hacking(run) if step is None else step)
    if step is not None:
        raise UserError(f"{name} is not a run, so it has no steps to choose from.")
    if checkpoint_index.is_checkpoint(path):
        checkpoint = checkpoints.read(path, checkpoints.to_sample)
        run = Run(run.path.parent.parent)
        is_in_run = run.checkpoint(checkpoint["step"]) == path.absolute() and run.exists()
        return _of_checkpoint(checkpoint, run if is_in_run else None)
    if (path / EXPORT_INDEX).exists():
        return _read_export(path)
    is_hub_id = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", str(name)) and not path.parent.is_dir()
    if path.is_dir() or is_hub_id:
        return None
    raise UserError(f"{name} does not exist. Give a run, an export, a diffusers folder or a hub id.")


def _read_run(run: Run, step: int | None) -> Stored:
    if step is None:
        return _of_checkpoint(checkpoints.newest_sound(run, checkpoints.to_sample)[1], run)
    if step not in run.checkpoints():
        raise UserError(f"{run.path} has no checkpoint at step {step}. It has: {list(run.checkpoints())}.")
    return _of_checkpoint(checkpoints.read(run.checkpoint(step), checkpoints.to_sample), run)


def _of_checkpoint(checkpoint: Mapping[str, Any], run: Run | None) -> Stored:
    # A run's present settings count over those that a checkpoint was saved with; the model's cannot differ.
    config = Config(**(run.describe() if run else checkpoint)["config"])
    emas = {config.ema.length: checkpoint["ema"], **checkpoint.get("averages", {})}
    results = on_own_data(run) if run else []
    return Stored(config, Signature(**checkpoint["signature"]), checkpoint["step"], emas, results, run)


def _before_hacking(run: Run) -> int | None:
    """Return the newest checkpoint that passed the checks for reward hacking, if the last check failed."""
    passed = last_unhacked_step(run)
    if passed is None or not run.checkpoints():
        return None
    newest = max(run.checkpoints())
    step = max((step for step in run.checkpoints() if step <= passed), default=None)
    if step is None:
        raise UserError(
            f"{run.path} shows signs of reward hacking, and has no checkpoint from before them; see "
            f"{run.report}. Train with a lower finetuning.kl_budget, or take the hacked weights by their "
            f"step: --step {newest}."
        )
    log.warning("%s shows signs of reward hacking, so this is step %d, not %d.", run.path, step, newest)
    return step


def _read_export(folder: Path) -> Stored:
    try:
        index = json.loads((folder / EXPORT_INDEX).read_bytes())
        check_version(index["format_version"], folder)
        weights = safetensors.torch.load_file(folder / EXPORT_WEIGHTS)
    except (json.JSONDecodeError, safetensors.SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"The export in {folder} is damaged or incomplete ({error}). Copy it again."
        ) from error
    found = places.restored(
        Config(**index["config"]), Signature(**index["signature"]), index.get("places", {}), folder
    )
    results = [Result(**result) for result in index.get("results", [])]
    return Stored(found.config, found.signature, index["step"], {found.config.ema.length: weights}, results)
