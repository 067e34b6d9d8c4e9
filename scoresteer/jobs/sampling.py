"""`ss.write_samples`: drawing a model's samples into a folder."""

import math
import os
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.denoiser import Denoiser, with_weak_head
from scoresteer.errors import UserError
from scoresteer.evaluation.drawing import at_point
from scoresteer.evaluation.fast_sampling import common_batch, fast_sampling
from scoresteer.evaluation.progress import carry_on, in_step
from scoresteer.files import write_json
from scoresteer.jobs import sample_files
from scoresteer.jobs.sample_conditions import (
    Conditions,
    Labels,
    Vectors,
    Words,
    as_labels,
    as_vector_words,
    as_words,
    condition_values,
)
from scoresteer.jobs.sample_summary import Samples
from scoresteer.models.guides import GuideSource, RewardSource
from scoresteer.models.load import AtBest, BestSettings
from scoresteer.models.loading import Opened, as_denoiser, open_in_memory
from scoresteer.models.stacks import open_stack
from scoresteer.models.steering import MethodSource, Steering, steerings, sweep_of
from scoresteer.networks.hardware import default_device
from scoresteer.networks.identity import model_digest
from scoresteer.networks.modes import evaluating
from scoresteer.networks.own import makes_arrays
from scoresteer.networks.weights import digest, short_hash
from scoresteer.pixels import to_pixels
from scoresteer.records.cells import Point
from scoresteer.settings import adaptation
from scoresteer.settings.evaluation import Sampling, checked_internal_scale
from scoresteer.steering.population import pooled
from scoresteer.steering.sweep import Sweep

ON_SHEET = 100
SAMPLER_AXES = ("steps", "interval")  # the axes of the grid that are settings of the sampler


class _Axes(NamedTuple):
    """The other axes of the grid. Each is None if it is left to the best cell."""

    scale: float | None
    internal_scale: float | None
    strength: float | None
    ema: float | None


def write_samples(
    model: str | os.PathLike[str] | Denoiser,
    out: str | os.PathLike[str],
    *,
    n: int | None = None,
    label: Labels | None = None,
    prompt: Words | None = None,
    vector: Vectors | None = None,
    control: Words | None = None,
    control_map: Words | None = None,
    prompt_image: Words | None = None,
    adapters: Words | None = None,
    strength: float | None = None,
    scale: float | None = None,
    internal_scale: float | None = None,
    method: MethodSource | None = None,
    reward: RewardSource | None = None,
    guide: GuideSource | None = None,
    options: Mapping[str, object] | None = None,
    steps: int | None = None,
    sampler: str | None = None,
    interval: tuple[float, float] | str | None = None,
    ema: float | None = None,
    npz: bool = False,
    seed: int | None = None,
    step: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
) -> Samples:
    """Draw samples into a folder, as `scoresteer sample` does. Under several ranks, each must call it.

    What is left open is taken from the best cell that was evaluated, and then from the run's config. Each
    condition takes one value or k of them, and sample i gets the (i mod k)-th.

    Args:
        model: A run, a checkpoint, an export, a diffusers folder or hub id, or a `Denoiser`.
        out: The folder that gets images/, sheet.png and samples.json. It must hold no earlier samples.
        n: Samples to draw; 64 by default.
        label: Class names or indices. By default all classes, in their shares of the data.
        prompt: Captions.
        vector: Vectors to condition on, as (D,) or (k, D) numbers.
        control: Image files, from which a ControlNet makes its control as in training.
        control_map: Control images, to use as they are.
        prompt_image: Image files for an IP-Adapter.
        adapters: Adapters to stack on, each as NAME or NAME:STRENGTH.
        strength: Multiplies every adapter's effect; 0 is the base.
        scale: The guidance scale, in the method's own convention.
        internal_scale: The scale of internal guidance, for a model with a weak head; 1 is none.
        method: A registered name, "file.py:Class", or a class or callable (base, scale) -> Denoiser.
        reward: The reward that the method needs: a name as `--reward` takes it, or a function.
        guide: The guide that the method needs: a run, a checkpoint, an export or a network.
        options: The method's options.
        steps: Solver steps.
        sampler: `multistep`, `euler`, `ddim`, `heun` or `sde`.
        interval: The lowest and highest noise level at which guidance applies, or "all".
        ema: The length of the EMA to use.
        npz: Write samples.npz, as ADM's evaluation takes it, in place of images/.
        seed: Sample i depends on the seed and on i alone.
        step: The run's checkpoint to use; by default its newest.
        batch_size: Samples per rank at a time.
        device: By default a GPU if there is one. For a `Denoiser` it is the model's own, and on
            another device a copy is used.
    """
    folder = Path(out).expanduser()
    given = _given_settings(
        n=n, steps=steps, sampler=sampler, interval=interval, seed=seed, batch_size=batch_size
    )
    axes = _checked(_Axes(scale, internal_scale, strength, ema))
    conditions = Conditions(
        label=as_labels(label),
        text=as_words(prompt),
        vector=as_vector_words(vector),
        control=as_words(control),
        control_map=as_words(control_map),
        prompt_image=as_words(prompt_image),
    )
    stack = adaptation.stacked(as_words(adapters))
    [how] = steerings(None if method is None else [method], reward, guide, options)
    ranks.first(lambda: sample_files.check_unused(folder))

    if isinstance(model, AtBest):  # guidance is applied once, or the two scales would multiply
        if how.is_own:
            given, axes = _with_best(given, axes, model.settings)
        model = model.base
    if isinstance(model, nn.Module):
        name = type(model).__name__
        if step is not None or stack:
            raise UserError(
                "`step` and `adapters` need a saved model. Give its name in place of the model itself."
            )
        model = as_denoiser(model, name)
        device = model.device if device is None else torch.device(device)
        opened = open_in_memory(model, device)
        axes = _with_own_strength(axes, model)
    else:
        name = os.fspath(model)
        device = default_device(device)
        opened = open_stack(name, step, device, stack)

    sweep, settings, point = _settle(opened, how, given, axes, device)
    if isinstance(model, nn.Module):
        sweep = replace(sweep, reusable=False)
    adapted = adapted_in(sweep.model)
    if sweep.only not in (None, point.scale):
        raise UserError(
            f"--scale {point.scale:g} needs a conditional model that was trained with condition dropout."
        )
    if adapted is None and point.strength != 1:
        raise UserError(f"{name} has no adapter for --strength to scale. Add one with --adapter.")

    with evaluating(sweep.model), at_point(sweep.model, point):
        values = condition_values(conditions, opened, sweep, point.scale, settings.n)
        all_classes = {"label": list(sweep.classes)} if "label" in values else {}
        samples = Samples(
            folder=folder,
            model=name,
            step=opened.step,
            scale=point.scale,
            convention=sweep.convention,
            **settings.model_dump(exclude={"batch_size"}),
            method=sweep.method,
            ema=point.ema or opened.default_ema,
            cell=point.name,
            labels=[sweep.classes[index] for index in values.get("label", ())],
            conditions=all_classes | conditions.given,
            adapters=stack if adapted else None,
            strength=point.strength if adapted else None,
            internal_scale=point.internal_scale if with_weak_head(sweep.model) else None,
        )
        return _write(samples, sweep, values, settings.batch_size, npz)


def _given_settings(**arguments: object) -> Sampling:
    """Return checked settings, in which only the arguments other than None count as set."""
    return Sampling.given({key: value for key, value in arguments.items() if value is not None})


def _checked(axes: _Axes) -> _Axes:
    scale = axes.scale
    if scale is not None and not 0 <= scale < math.inf:
        raise UserError(f"--scale {scale:g}: it should be at least 0 (0 is unconditional, 1 conditional).")
    if axes.internal_scale is not None:
        checked_internal_scale(axes.internal_scale)
    if axes.strength is not None:
        adaptation.checked(axes.strength)
    return axes


def _with_best(given: Sampling, axes: _Axes, best: BestSettings) -> tuple[Sampling, _Axes]:
    """Return the settings and axes with the best cell's values wherever none was given."""
    defaults = {"steps": best.steps, "sampler": best.sampler, "interval": best.interval}
    settings = Sampling.given(defaults | given.model_dump(exclude_unset=True))
    scale = best.scale if axes.scale is None else axes.scale
    internal_scale = best.internal_scale if axes.internal_scale is None else axes.internal_scale
    return settings, axes._replace(scale=scale, internal_scale=internal_scale)


def _with_own_strength(axes: _Axes, model: Denoiser) -> _Axes:
    """Return the axes with the adapters' present strength, since a model in memory has no best cell."""
    adapted = adapted_in(model)
    if adapted and axes.strength is None:
        return axes._replace(strength=adapted.strength)
    return axes


def _settle(
    opened: Opened, how: Steering, given: Sampling, axes: _Axes, device: torch.device
) -> tuple[Sweep, Sampling, Point]:
    """Choose each setting: what was given counts first, then the best evaluated cell, then the config."""
    configured = opened.evaluation.model_dump(include={*SAMPLER_AXES, "sampler"})
    settings = Sampling.given(configured | how.sampling_settings(given.model_dump(exclude_unset=True)))
    sweep = sweep_of(opened, how, settings, device)

    fixed = {axis: value for axis, value in axes._asdict().items() if value is not None}
    fixed |= given.model_dump(include=set(SAMPLER_AXES), exclude_unset=True)
    cell = {"scale": sweep.usual, **opened.winner(sweep, fixed), **fixed}
    point = Point(**cell)
    chosen = settings.model_copy(update={axis: cell[axis] for axis in SAMPLER_AXES if axis in cell})
    if chosen != settings or point.ema is not None:
        sweep = sweep_of(opened.at(point.ema), how, chosen, device)
    return sweep, chosen, point


def _write(
    samples: Samples, sweep: Sweep, values: dict[str, Tensor], batch_size: int | None, npz: bool
) -> Samples:
    """Fill the folder, and return `samples` with the figures that the method learned."""
    with sample_files.claimed(samples.folder):
        first_images = _draw(samples, sweep, values, batch_size or common_batch(sweep.model), npz)
        parts = [part for rank in ranks.gather(first_images) for part in rank]
        if parts:
            sample_files.write_sheet(samples.folder, torch.cat(parts), values, samples.n)
        results = [result for rank in ranks.gather(sweep.results) for result in rank]
        if results:
            samples = replace(samples, figures=pooled(results))
        ranks.first(lambda: write_json(samples.folder / sample_files.SUMMARY, samples.summary()))
    return samples


def _draw(
    samples: Samples, sweep: Sweep, values: dict[str, Tensor], batch_size: int, npz: bool
) -> list[Tensor]:
    """Draw and write this rank's share. Return its batches of the images that belong on the sheet."""
    arrays = makes_arrays(sweep.model)

    def draw(index: Tensor) -> Tensor:
        condition = {key: rows[index % len(rows)] for key, rows in values.items()}
        decoded = sweep.model.decode(sweep.generate(samples.scale, index, condition or None))
        return (decoded.float() if arrays else to_pixels(decoded)).cpu()

    writer: AbstractContextManager[sample_files.Draw]
    if arrays or npz:
        job = ranks.first(lambda: _job_name(samples, sweep, values, batch_size))
        writer = sample_files.as_npz(
            draw, samples.folder, samples.n, job, _label_arrays(sweep, values, samples.n)
        )
    else:
        writer = sample_files.as_pngs(draw, samples.folder, samples.n)

    first_images = []
    calls = samples.n * samples.steps / ranks.count()
    # Only a reusable sweep holds nothing that was given in Python, which its caller may need again.
    with writer as write, fast_sampling(sweep.model, calls, disposable=sweep.reusable), torch.no_grad():
        for index in in_step(samples.n, batch_size, carry_on, "Sampling"):
            batch = write(index)
            if not arrays and index[0] < ON_SHEET:
                first_images.append(batch[index < ON_SHEET])
    return first_images


def _job_name(samples: Samples, sweep: Sweep, values: dict[str, Tensor], batch_size: int) -> str:
    """Return a name that a later job shares only if it would draw the same batches, so that it can resume."""
    if not sweep.reusable:
        return uuid.uuid4().hex
    return short_hash(samples.summary(), model_digest(sweep.model), digest(values), batch_size, ranks.count())


def _label_arrays(sweep: Sweep, values: dict[str, Tensor], n: int) -> dict[str, np.ndarray]:
    """Return the (n,) labels under ADM's name for them, and the names of the classes."""
    if "label" not in values:
        return {}
    return {"arr_1": np.resize(values["label"].numpy(), n), "classes": np.array(sweep.classes, str)}
