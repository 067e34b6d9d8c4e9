"""Opening a trained model: a run, one checkpoint, an export, or a pretrained diffusers model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from scoresteer import ranks
from scoresteer.errors import UserError
from scoresteer.launch.config import Config
from scoresteer.launch.tasks import build_model, task_of
from scoresteer.networks import checkpoints
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.weights import copy_into, trained_state
from scoresteer.records.result import Result
from scoresteer.records.run import Run, check_version
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.model import Signature
from scoresteer.steering.sweep import Sweep, cfg_sweep

EXPORT_INDEX, EXPORT_WEIGHTS = "scoresteer.json", "model.safetensors"


@dataclass(frozen=True)
class Opened:
    model: Any  # a Denoiser, or what another task trains
    config: Config | None = None  # None for a pretrained model
    step: int = 0
    run: Run | None = None
    results: Sequence[Result] = ()

    def sweep(self, settings: Sampling) -> Sweep:
        """The model's own kind of guidance."""
        if self.config is None:
            return cfg_sweep(self.model, settings)
        return task_of(self.config).sweep(self.config, self.model, settings)

    def best_scale(self, sweep: Sweep, strength: float = 1.0) -> float | None:
        """The winner of this kind of guidance, in the largest evaluation nearest to this step."""
        method = json.loads(json.dumps(sweep.method))
        alike = [result for result in self.results if result.complete and result.protocol.method == method]
        nearest = min(
            alike, key=lambda result: (abs(result.step - self.step), -result.protocol.n), default=None
        )
        cells = nearest.cells if nearest else []
        best = min(cells, key=lambda cell: (abs(cell.strength - strength), cell.distance), default=None)
        return best.scale if best else None


def load(name: str | Path, step: int | None = None, device: str | torch.device | None = None) -> Any:
    """The frozen model of a run, checkpoint file, export, diffusers folder or hub id, with averaged weights.

    `step` picks a run's checkpoint, by default the newest. `device` is by default a GPU if there is one.
    """
    return open_model(
        name, step, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    ).model


def open_model(name: str | Path, step: int | None, device: torch.device) -> Opened:
    stored, run = read_stored(name, step)
    if stored is None:
        from scoresteer.networks.pretrained import load_pretrained

        prepare_for_sampling(pretrained := load_pretrained(str(name)), "auto", device)
        return Opened(pretrained)
    # A run's present settings count over those that a checkpoint was saved with; the model's cannot differ.
    config = Config(**(run.describe() if run else stored)["config"])
    model = build_model(config, Signature(**stored["signature"]))
    copy_into(trained_state(model), stored["ema"])
    prepare_for_sampling(model, str(config.trainer.precision), device)
    results = run.results() if run else [Result(**result) for result in stored.get("results", [])]
    return Opened(model, config, stored["step"], run, results)


def read_stored(name: str | Path, step: int | None) -> tuple[dict[str, Any] | None, Run | None]:
    """The `step`, `config`, `signature` and `ema` of one of our models, and its run if it has one."""
    path, run = Path(name).expanduser(), Run(name)
    if run.identity.exists():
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


def _read_export(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / EXPORT_INDEX).read_bytes())
        check_version(index["format_version"], folder)
        if str(index["config"].get("base")).startswith("./"):  # a merged export holds its base
            index["config"]["base"] = str((folder / index["config"]["base"]).absolute())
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
