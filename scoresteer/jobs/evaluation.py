"""The guidance grid of a saved model."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.errors import UserError
from scoresteer.evaluation.drawing import Variants
from scoresteer.evaluation.grid import NO_IMAGES, Grid
from scoresteer.evaluation.report.page import check_report_is_ours, write_report
from scoresteer.models.data import open_shards
from scoresteer.models.loading import Opened
from scoresteer.models.stacks import open_stack
from scoresteer.models.steering import Steering, sweep_of
from scoresteer.networks.own import makes_arrays
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.data import Data
from scoresteer.settings.evaluation import Evaluation


def evaluate_model(
    name: str,
    step: int | None,
    changes: dict[str, Any],
    data: str | None,
    out: Path | None,
    device: torch.device,
    how: Steering | None = None,
    adapters: Sequence[tuple[str, float]] = (),
) -> tuple[Result, Run]:
    """Score the model with its config's evaluation settings and these `changes`. Every rank must call it."""
    opened = open_stack(name, step, device, adapters)
    if makes_arrays(opened.model):
        raise UserError(NO_IMAGES)
    run = Run(out) if out else opened.run
    if run is None:
        raise UserError(f"{name} is not a run, so give --out, a folder for the results.")
    ranks.first(lambda: check_report_is_ours(run))
    in_own_run = opened.run is not None and opened.run.path.resolve() == run.path.resolve()
    settings = (opened.config.evaluation if opened.config else Evaluation()).changed(changes)
    variants = variants_of(opened, how, device)
    sweep = variants.sweep(settings, None)
    grid = Grid(open_shards(_real_data(opened, sweep.model, data)), settings, device)
    result = grid(sweep, run.evaluations, opened.step, variants, None if in_own_run else name)
    ranks.first(lambda: write_report(run))
    return result, run


def variants_of(opened: Opened, how: Steering | None, device: torch.device) -> Variants:
    at = lru_cache(1)(opened.at)
    return Variants(lambda settings, length: sweep_of(at(length), how, settings, device), opened.lengths)


def _real_data(opened: Opened, model: Any, path: str | None) -> Data:
    """The run's own data, or the shards at `path` read in the model's shape."""
    adapted = adapted_in(model)
    derived = [name for name, adapter in adapted.pictures.items() if not adapter.from_data] if adapted else []
    conditions = [name for name in model.conditions if name not in derived]
    if opened.config and opened.config.data:
        changes: dict[str, Any] = {"path": path, "validation": None} if path else {}
        if "vector" in model.conditions:  # a guide may aim at vectors that its base never saw
            changes["conditions"] = conditions
        return opened.config.data.model_copy(update=changes)
    if path is None:
        raise UserError(
            "This model does not know its data, so give --data, shards of real images to compare with."
        )
    if adapted and opened.stored and not opened.is_stack:  # as in its run, not with all that its base takes
        conditions = [name for name in conditions if name in opened.stored.signature.conditions]
    channels, *size = model.decode(torch.zeros(1, *model.shape, device=model.device)).shape[1:]
    text_encoder = getattr(
        getattr(adapted.base if adapted else model, "signature", None), "text_encoder", None
    )
    return Data(path=path, size=size, channels=channels, conditions=conditions, text_encoder=text_encoder)
