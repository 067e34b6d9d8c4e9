"""Writing a model's samples to a folder."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.conditions import fields
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.sampling import fitting_batch
from scoresteer.errors import UserError
from scoresteer.evaluation.progress import carry_on, in_step
from scoresteer.evaluation.shares import proportional_order
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import write_json
from scoresteer.jobs.sample_files import SHEET, SUMMARY, as_npz, as_pngs, check_unused, claimed
from scoresteer.models.loading import Opened
from scoresteer.models.stacks import PICTURES, open_stack, read_pictures
from scoresteer.models.steering import Steering, sweep_of
from scoresteer.networks.identity import model_digest
from scoresteer.networks.own import makes_arrays
from scoresteer.networks.weights import digest
from scoresteer.pixels import to_pixels
from scoresteer.records.result import Point
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.population import pooled
from scoresteer.steering.sweep import Sweep

OPTIONS = {"label": "--label", "text": "--prompt", "vector": "--vector"} | PICTURES
ON_SHEET = 100
SOLVING = ("steps", "interval")  # the axes of the grid that are settings of the sampler


def write_samples(
    name: str,
    step: int | None,
    out: Path,
    asked: dict[str, list[str]],
    cell: dict[str, Any],
    changes: dict[str, Any],
    device: torch.device,
    how: Steering | None = None,
    adapters: Sequence[tuple[str, float]] = (),
    npz: bool = False,
) -> dict[str, Any]:
    """Sample i takes the (i mod k)-th of the k values `asked` of each condition. Every rank must call it.

    `cell` has the scale, strength and ema, each of which is None if it is left open.
    """
    ranks.first(lambda: check_unused(out))
    opened = open_stack(name, step, device, adapters)
    sweep, settings, point = _settle(opened, cell, changes, how, device)
    scale, strength = point.scale, point.strength
    if sweep.only not in (None, scale):
        raise UserError(
            f"--scale {scale:g} needs a conditional model that was trained with condition dropout."
        )
    if adapted := adapted_in(sweep.model):
        adapted.strength = strength
    elif strength != 1:
        raise UserError(f"{name} has no adapter for --strength to scale. Add one with --adapter.")
    choices = _choices(sweep, asked, scale, read_pictures(adapted, asked))
    if "label" in choices and not asked["label"]:
        choices["label"] = _labels_in_shares(opened, sweep, settings.n)

    summary = {"model": name, "step": opened.step, "scale": scale, "convention": sweep.convention}
    summary |= settings.model_dump(mode="json", exclude={"batch_size"}) | {"method": sweep.method}
    summary |= {"ema": point.ema or next(iter(opened.lengths), None), "cell": point.name}
    summary["labels"] = [sweep.classes[label] for label in choices.get("label", ())]  # they take turns
    summary["conditions"] = {
        key: words or sweep.classes for key, words in asked.items() if words or key in choices
    }
    if adapted:
        summary |= {"adapters": list(adapters), "strength": strength}
    with claimed(out):
        _draw(sweep, settings, summary, choices, out, npz)
        if results := [result for rank in ranks.gather(sweep.results) for result in rank]:
            summary["figures"] = pooled(results)
        ranks.first(lambda: write_json(out / SUMMARY, summary))
    return summary


def _draw(
    sweep: Sweep,
    settings: Sampling,
    summary: dict[str, Any],
    choices: dict[str, Tensor],
    out: Path,
    npz: bool,
) -> None:
    shown, n, arrays = [], settings.n, makes_arrays(sweep.model)
    chunk = settings.batch_size or fitting_batch(sweep.model)

    def draw(index: Tensor) -> Tensor:
        condition = {key: values[index % len(values)] for key, values in choices.items()} or None
        decoded = sweep.model.decode(sweep.generate(summary["scale"], index, condition))
        return (decoded.float() if arrays else to_pixels(decoded)).cpu()

    writer = as_pngs(draw, out, n)
    if arrays or npz:
        job = repr([summary, model_digest(sweep.model), digest(choices), chunk, ranks.count()])
        others = {}
        if "label" in choices:
            others = {
                "arr_1": np.resize(choices["label"].numpy(), n),
                "classes": np.array(sweep.classes, str),
            }
        writer = as_npz(draw, out, n, ranks.first(hashlib.sha256(job.encode()).hexdigest)[:16], others)
    with writer as write, torch.no_grad():
        for index in in_step(n, chunk, carry_on, "Sampling"):
            samples = write(index)
            if not arrays and index[0] < ON_SHEET:
                shown.append(samples[index < ON_SHEET])
    if parts := [part for rank in ranks.gather(shown) for part in rank]:
        images = torch.cat(parts)
        period = max(map(len, choices.values()), default=1)
        if choices.keys() == {"label"} and period == n:  # classes do not take turns, so group them
            images = images[choices["label"][: len(images)].argsort(stable=True)]
        _save_sheet(out / SHEET, images, period)


def _settle(
    opened: Opened, cell: dict[str, Any], changes: dict[str, Any], how: Steering | None, device: torch.device
) -> tuple[Sweep, Sampling, Point]:
    """What was given counts first, then the best evaluated cell, then the run's config."""
    own = opened.config.evaluation.model_dump(include={*SOLVING, "sampler"}) if opened.config else {}
    settings = Sampling(**own | changes)
    sweep = sweep_of(opened, how, settings, device)
    fixed = {axis: value for axis, value in cell.items() if value is not None}
    fixed |= {axis: getattr(settings, axis) for axis in SOLVING if changes.get(axis)}
    point: dict[str, Any] = {"scale": sweep.usual} | opened.winner(sweep, fixed) | fixed
    chosen = settings.model_copy(update={axis: point[axis] for axis in SOLVING if axis in point})
    if chosen != settings or "ema" in point:
        sweep = sweep_of(opened.at(point.get("ema")), how, chosen, device)
    return sweep, chosen, Point(**point)


def _choices(
    sweep: Sweep, asked: dict[str, list[str]], scale: float, pictures: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The distinct values of each condition, as the model takes them."""
    takes = [OPTIONS[key] for key in sweep.conditions if key in OPTIONS]
    for key in (key for key, words in asked.items() if words and key not in (*sweep.conditions, *PICTURES)):
        raise UserError(
            f"This model takes no {OPTIONS[key]}; it {f'takes {takes[0]}' if takes else 'is unconditional'}."
        )
    if "label" in sweep.conditions and not sweep.classes:
        raise UserError(
            "The reward takes a label, but no classes are known. Wrap it as Reward(function, classes)."
        )
    choices = dict(pictures)
    if asked["label"]:
        choices["label"] = class_indices(asked["label"], sweep.classes)
        if (adapted := adapted_in(sweep.model)) and adapted.classes == list(sweep.classes):
            choices["label"] = adapted.read_labels(asked["label"])
    elif "label" in sweep.conditions and not any(asked.values()):
        choices["label"] = torch.arange(len(sweep.classes))
    if asked["text"]:
        if "text" not in (read := fields(sweep.model.read(asked["text"]))):
            raise UserError("This model's data did not say which text encoder made its embeddings.")
        choices["text"] = read["text"].cpu()
    if asked["vector"]:
        try:
            choices["vector"] = torch.tensor(
                [[float(x) for x in vector.split(",")] for vector in asked["vector"]]
            )
        except ValueError:
            raise UserError(
                "--vector takes numbers with commas between them, equally many in each."
            ) from None
    if takes and not choices and scale != 0:
        raise UserError(
            f"This model needs {' or '.join(takes)}; or give --scale 0 for unconditional samples."
        )
    return choices


def _labels_in_shares(opened: Opened, sweep: Sweep, n: int) -> Tensor:
    """Return labels for the samples to take in turn, in their shares of the training data if it is known."""
    every = torch.arange(len(sweep.classes))
    if opened.stored is None:
        return every
    signature = opened.stored.signature
    known = dict(zip(signature.classes, signature.class_counts, strict=False))
    counts = torch.tensor([known.get(name, 0) for name in sweep.classes])
    if not counts.any():
        return every
    labels = proportional_order(counts, n)
    return every if torch.equal(labels, torch.arange(n) % len(every)) else labels


def _save_sheet(path: Path, images: Tensor, period: int) -> None:
    """About square, with one column per condition where that fits."""
    columns = period if 4 <= period <= min(16, len(images)) else math.ceil(math.sqrt(len(images)))
    places = torch.arange(math.ceil(len(images) / columns) * columns).view(-1, columns)
    save_sheet(path, images[places.clamp(max=len(images) - 1)], places < len(images))
