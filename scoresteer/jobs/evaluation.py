"""`ss.evaluate`: the guidance grid of a saved model, or of one in memory."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import nn

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.evaluation.drawing import Candidate, Variants
from scoresteer.evaluation.grid import NO_IMAGES, Grid
from scoresteer.evaluation.own_metrics import MetricSources
from scoresteer.evaluation.report.page import check_report_is_ours, write_report
from scoresteer.models.data import open_shards
from scoresteer.models.guides import GuideSource, RewardSource
from scoresteer.models.load import AtBest
from scoresteer.models.loading import Opened, open_in_memory
from scoresteer.models.stacks import open_stack
from scoresteer.models.steering import MethodSource, Steering, steerings, sweep_of
from scoresteer.networks.hardware import default_device
from scoresteer.networks.modes import evaluating
from scoresteer.networks.own import makes_arrays
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.adaptation import checked, stacked
from scoresteer.settings.data import Data
from scoresteer.settings.evaluation import grid_changes
from scoresteer.settings.urls import check_url

PathLike = str | os.PathLike[str]
Interval = Sequence[float] | str


def evaluate(
    model: PathLike | nn.Module,
    *,
    data: PathLike | ShardDataModule | None = None,
    out: PathLike | None = None,
    scales: Sequence[float] | float | str | None = None,
    internal_scales: Sequence[float] | float | str | None = None,
    methods: Sequence[MethodSource] | MethodSource | None = None,
    n: int | None = None,
    features: str | None = None,
    metrics: MetricSources | None = None,
    rank_by: str = "distance",
    reward: RewardSource | None = None,
    guide: GuideSource | None = None,
    options: Mapping[str, object] | None = None,
    adapters: Sequence[PathLike | tuple[PathLike, float]] = (),
    strengths: Sequence[float] | float | str | None = None,
    steps: Sequence[int] | int | str | None = None,
    sampler: str | None = None,
    interval: Interval | None = None,
    intervals: Sequence[Interval | None] | None = None,
    ema: Sequence[float] | float | str | None = None,
    search: bool | None = None,
    seed: int | None = None,
    weights: PathLike | None = None,
    reference_size: int | None = None,
    step: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Score a model at each cell of a guidance grid, and return the result.

    What is left as None is taken from the `evaluation` section of the model's config, or else from that
    section's defaults. In a process group every rank must call it; they share the work, and all get the
    result.

    Args:
        model: A run, checkpoint, export, diffusers folder or hub id; or a `Denoiser`.
        data: The real images: shards, or their DataModule. By default, those that the run trained on.
        out: A folder for the results and the report. By default a run's own, and for other models none.
        scales: The guidance scales to try.
        internal_scales: The scales of internal guidance to try with each, for a model with a weak head.
        methods: The guidance methods to compare on the same noise and labels. Each is a name,
            "file.py:Class", or a class or function that takes (base, scale). By default, the model's own.
        n: Samples per cell.
        features: "inception", "dinov2" or "classifier".
        metrics: Further columns, by name. Each is a `torchmetrics.Metric`, a function from images
            (B, C, H, W) in [-1, 1] to values (B,), or the "file.py:name" of either.
        rank_by: The figure that decides the best cell: a built-in one such as "kid", or one of `metrics`.
        reward: The reward of the methods that need one.
        guide: The guide of the methods that need one.
        options: The methods' options. Each goes to every method that has it.
        adapters: Adapters to stack on: each a name, "NAME:STRENGTH", or (name, strength).
        strengths: The adapter strengths to try at each scale.
        steps: The number of solver steps, or several to try.
        sampler: The solver.
        interval: The lowest and highest noise level to guide at, or "all".
        intervals: Several of those to try.
        ema: The EMA lengths to try, or "all".
        search: Find each method's best cell by successive halving.
        seed: Sample i depends on the seed and on i alone.
        weights: Other weights of the feature extractor.
        reference_size: Compare with this many real images. By default, with all, up to 2 million.
        step: The run's checkpoint. By default, its newest.
        batch_size: Samples per rank at a time.
        device: By default a GPU if there is one. A model that lies elsewhere is copied there.
    """
    if not isinstance(rank_by, str):
        raise UserError(f"rank_by is the name of a figure or of a metric; got a {type(rank_by).__name__}.")
    changes = grid_changes(
        scales=scales,
        internal_scales=internal_scales,
        strengths=strengths,
        n=n,
        steps=steps,
        sampler=sampler,
        interval=interval,
        intervals=intervals,
        ema=ema,
        search=search,
        seed=seed,
        features=features,
        weights=None if weights is None else os.fspath(weights),
        reference_size=reference_size,
        batch_size=batch_size,
    )
    if isinstance(data, str | os.PathLike):
        data = os.fspath(data)
        check_url("--data", data)
    device = default_device(device)
    chosen = steerings(methods, reward, guide, options)
    opened = _open(model, step, device, adapters)
    if makes_arrays(opened.model):
        raise UserError(NO_IMAGES)
    run = opened.run if out is None else Run(Path(out).expanduser())
    if run:
        ranks.first(lambda: check_report_is_ours(run))

    with ExitStack() as stack:
        stack.enter_context(evaluating(opened.model))
        candidates = _candidates(opened, chosen, changes, device, is_saved=not isinstance(model, nn.Module))
        first = candidates[0]
        if data is None or isinstance(data, str):
            data = open_shards(_real_data(opened, first.sweep.model, data))
        elif not isinstance(data, ShardDataModule):
            raise UserError(f"data should be shards or a ShardDataModule; got a {type(data).__name__}.")
        data.encode_text_on(device)
        grid = Grid(data, first.settings, device, metrics=metrics, rank_by=rank_by)
        if run:
            folder = run.evaluations
        else:
            folder = Path(ranks.first(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
        result = grid.compare(candidates, folder, opened.step, _name(model, opened, run))
    if run:
        ranks.first(lambda: write_report(run))
        result.report = run.report
    return result


def _open(
    model: PathLike | nn.Module,
    step: int | None,
    device: torch.device,
    adapters: Sequence[PathLike | tuple[PathLike, float]],
) -> Opened:
    if isinstance(model, str | os.PathLike):
        listed = [adapters] if isinstance(adapters, str) else adapters
        return open_stack(os.fspath(model), step, device, [_with_strength(each) for each in listed])
    if step is not None or adapters:
        raise UserError("step and adapters are for a model that is given by its path. Leave them out.")
    if isinstance(model, AtBest):  # the grid's guidance replaces its own, or the two scales would multiply
        model = model.base
    return open_in_memory(model, device)


def _with_strength(adapter: PathLike | tuple[PathLike, float]) -> tuple[str, float]:
    if isinstance(adapter, tuple):
        name, strength = adapter
        return os.fspath(name), checked(strength)
    return stacked([os.fspath(adapter)])[0]


def _name(model: PathLike | nn.Module, opened: Opened, run: Run | None) -> str | None:
    """Return what the result calls the model, or None if it goes to the model's own run."""
    if isinstance(model, nn.Module):
        return f"{type(model).__name__} in memory"
    if run and opened.run and run.path.resolve() == opened.run.path.resolve():
        return None
    return os.fspath(model)


def _candidates(
    opened: Opened,
    chosen: Sequence[Steering],
    changes: Mapping[str, object],
    device: torch.device,
    is_saved: bool,
) -> list[Candidate]:
    """Return each method with the settings that it would have in a grid of its own."""
    if opened.stored and changes.get("ema_lengths", opened.evaluation.ema_lengths):
        opened = replace(opened, stored=opened.stored.in_memory())  # training may prune it during the grid
    with_ema = lru_cache(1)(opened.at)  # shared, so that one copy of the model is held at a time
    any_has_interval = any(how.has_interval for how in chosen)
    candidates = []
    for how in chosen:
        own = dict(changes)
        if any_has_interval and not how.has_interval:  # then the interval was given for another method
            own.pop("interval", None)
            own.pop("intervals", None)
        settings = opened.evaluation.changed(how.grid_settings(own))
        variants = variants_of(opened, how, device, with_ema)
        sweep = variants.sweep(settings, None)
        if not is_saved:  # its code and its attributes can change unseen
            sweep = replace(sweep, reusable=False)
        candidates.append(Candidate(sweep, settings, variants, how.label))
    return candidates


def variants_of(
    opened: Opened,
    how: Steering | None,
    device: torch.device,
    with_ema: Callable[[float | None], Opened] | None = None,
) -> Variants:
    """Return the way to the model's sweep under this method, at any settings and EMA length."""
    at = with_ema or lru_cache(1)(opened.at)
    return Variants(lambda settings, length: sweep_of(at(length), how, settings, device), opened.lengths)


def _real_data(opened: Opened, model: Denoiser, path: str | None) -> Data:
    """Return the settings of the run's own data, or of the shards at `path` read in the model's shape."""
    adapted = adapted_in(model)
    derived = (
        [name for name, adapter in adapted.image_adapters.items() if not adapter.from_data] if adapted else []
    )
    conditions = [name for name in model.conditions if name not in derived]
    if opened.config and opened.config.data:
        changes: dict[str, object] = {"path": path, "validation": None} if path else {}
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
    signature = getattr(adapted.base if adapted else model, "signature", None)
    text_encoder = signature.text_encoder if signature else None
    shape = {"size": size, "channels": channels}
    return Data.given({"path": path, "conditions": conditions, "text_encoder": text_encoder, **shape})
