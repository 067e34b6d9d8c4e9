"""Opening a trained model: a run, one checkpoint, an export, or a pretrained diffusers model."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.errors import UserError
from scoresteer.models import places
from scoresteer.models.tasks import build_model, task_of
from scoresteer.networks import checkpoints
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.weights import copy_into, trained_state
from scoresteer.records.best_cell import winner
from scoresteer.records.ranking import on_own_data, own_results
from scoresteer.records.result import Result
from scoresteer.records.reward_checks import last_unhacked_step
from scoresteer.records.run import Run, check_version
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import Evaluation, Sampling, no_such_average
from scoresteer.settings.model import Signature
from scoresteer.steering.sweep import Sweep, cfg_sweep

log = logging.getLogger(__name__)

EXPORT_INDEX, EXPORT_WEIGHTS = "scoresteer.json", "model.safetensors"


@dataclass(frozen=True)
class Opened:
    model: Any  # a Denoiser, or what another task trains
    config: Config | None = None  # None for a pretrained model
    step: int = 0
    run: Run | None = None
    results: Sequence[Result] = ()
    stored: Mapping[str, Any] = field(default_factory=dict, repr=False)  # its signature and its averages

    @property
    def lengths(self) -> list[float]:
        """Those of the weight averages that there are to choose from. A stack of adapters has none."""
        return [] if getattr(self.model, "origin", None) else list(self.stored.get("averages", ()))

    def at(self, length: float | None) -> "Opened":
        """The same with another of its averages, or itself for None."""
        if length is None:
            return self
        if length not in self.lengths:
            raise no_such_average(length, self.lengths)
        assert self.config is not None
        device = next(self.model.parameters()).device
        return replace(self, model=_built(self.config, self.stored, self.stored["averages"][length], device))

    def sweep(self, settings: Sampling) -> Sweep:
        """The model's own kind of guidance."""
        if self.config is None:
            return replace(cfg_sweep(self.model, settings), reusable=True)
        return task_of(self.config).sweep(self.config, self.model, settings)

    def winner(self, sweep: Sweep, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """The axes of the best evaluated cell of this kind of guidance, nearest to the `fixed` values."""
        evaluation = self.config.evaluation if self.config else Evaluation()
        usual = {
            "steps": evaluation.steps,
            "interval": sweep.method.get("interval"),
            "ema": next(iter(self.lengths), None),
        }
        return winner(
            self.results, sweep.method, self.step, evaluation.model_dump(), usual, self.lengths, fixed
        )


def load(
    name: str | Path,
    step: int | None = None,
    device: str | torch.device | None = None,
    ema: float | None = None,
) -> Any:
    """The frozen model of a run, checkpoint file, export, diffusers folder or hub id, with averaged weights.

    `step` picks a run's checkpoint, by default the newest that shows no reward hacking.
    `device` is by default a GPU if there is one.
    `ema` picks the length of the average, by default the config's `ema.length`.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return open_model(name, step, device, ema).model


def open_model(name: str | Path, step: int | None, device: torch.device, ema: float | None = None) -> Opened:
    stored, run = read_stored(name, step)
    if stored is None:
        from scoresteer.networks.pretrained.pipeline import load_pretrained

        prepare_for_sampling(pretrained := load_pretrained(str(name)), "auto", device)
        return Opened(pretrained).at(ema)
    # A run's present settings count over those that a checkpoint was saved with; the model's cannot differ.
    config = Config(**(run.describe() if run else stored)["config"])
    model = _built(config, stored, with_average(stored, ema)["ema"], device)
    results = on_own_data(run) if run else [Result(**result) for result in stored.get("results", [])]
    kept = {"signature": stored["signature"], "averages": _averages(stored)}
    return Opened(model, config, stored["step"], run, results, kept)


def _built(
    config: Config, stored: Mapping[str, Any], weights: dict[str, Tensor], device: torch.device
) -> Any:
    model = build_model(config, Signature(**stored["signature"]))
    copy_into(trained_state(model), weights)
    prepare_for_sampling(model, str(config.trainer.precision), device)
    return model


def _averages(stored: Mapping[str, Any]) -> dict[float, dict[str, Tensor]]:
    return {stored["config"]["ema"]["length"]: stored["ema"], **stored.get("averages", {})}


def with_average(stored: dict[str, Any], length: float | None) -> dict[str, Any]:
    """What `read_stored` gave, with this average as its only one; or as it is for None."""
    if length is None:
        return stored
    if length not in (averages := _averages(stored)):
        raise no_such_average(length, averages)
    config = stored["config"] | {"ema": {"length": length, "others": []}}
    return stored | {"ema": averages[length], "averages": {}, "config": config}


def results_of(run: Run | None, stored: Mapping[str, Any]) -> list[Result]:
    """The run's finished grids that scored these very weights: this step, and this average."""
    if run is None:
        return []
    main, length = run.describe()["config"]["ema"]["length"], stored["config"]["ema"]["length"]
    alike = (result for result in own_results(run) if result.step == stored["step"])
    return [result for result in alike if length in result.protocol.axes.get("ema", [main])]


def read_stored(name: str | Path, step: int | None) -> tuple[dict[str, Any] | None, Run | None]:
    """The `step`, `config`, `signature` and `ema` of one of our models, and its run if it has one."""
    path, run = Path(name).expanduser(), Run(name)
    if run.identity.exists():
        step = _before_hacking(run) if step is None else step
        if step is not None and step not in run.checkpoints():
            raise UserError(
                f"{run.path} has no checkpoint at step {step}. It has: {list(run.checkpoints())}."
            )
        stored = checkpoints.newest_sound(run)[1] if step is None else checkpoints.read(run.checkpoint(step))
    elif step is not None:
        raise UserError(f"{name} is not a run, so it has no steps to choose from.")
    elif path.is_file():
        stored, run = checkpoints.read(path), Run(run.path.parent.parent)
        if run.checkpoint(stored["step"]) != path.absolute() or not run.identity.exists():
            return stored, None
    elif (path / EXPORT_INDEX).exists():
        return _read_export(path), None
    elif path.is_dir() or (re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", str(name)) and not path.parent.is_dir()):
        return None, None
    else:
        raise UserError(f"{name} does not exist. Give a run, an export, a diffusers folder or a hub id.")
    return stored, run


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


def _read_export(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / EXPORT_INDEX).read_bytes())
        check_version(index["format_version"], folder)
        places.restore(index, folder)
        return index | {"ema": safetensors.torch.load_file(folder / EXPORT_WEIGHTS)}
    except (json.JSONDecodeError, safetensors.SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"The export in {folder} is damaged or incomplete ({error}). Copy it again."
        ) from error


def open_on_every_rank(name: str, step: int | None, device: torch.device) -> Opened:
    """The same checkpoint on all ranks, even if training writes a newer one meanwhile."""
    opened: list[Opened] = []

    def choose() -> int | None:
        opened.append(open_model(name, step, device))
        return opened[0].step if Run(name).identity.exists() else None

    chosen = ranks.first(choose)
    return opened[0] if opened else open_model(name, chosen, device)
