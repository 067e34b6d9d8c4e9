"""The conditions that the grid asks of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from scoresteer.adapters.adapted import Adapted, adapted_in
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData, choose
from scoresteer.pixels import from_pixels
from scoresteer.steering.sweep import Sweep


@dataclass(frozen=True)
class Requests:
    """What the n samples are asked to be. It is the same at every scale."""

    labels: Tensor  # (n,), with -1 for none
    condition: Callable[[Tensor], Condition]  # of the samples with these indices
    # (indices, their uint8 images, their condition) -> (B,) figures of how well it was followed
    adherence: Callable[[Tensor, Tensor, Condition], dict[str, Tensor]] = lambda *_: {}
    period: int = 1  # the classes are balanced in any multiple of this many first samples


@lru_cache(1)  # it decodes n images, and every variant of a grid asks again
def _real(data: RealData, n: int) -> tuple[Tensor, Tensor]:
    """The indices and labels of n random real samples."""
    real = choose(data.info.count, n)
    return real, torch.cat([data.images(part)[1] for part in real.split(256)])


def requests(data: RealData, wanted: tuple[str, ...], n: int, classes: Sequence[str] = ()) -> Requests:
    """Labels take turns, so that classes are balanced. Other conditions are those of random real samples.

    `classes` are the model's, if it knows only some of the data's.
    """
    if not wanted:
        return Requests(torch.full((n,), -1), lambda index: None)
    if wanted == ("label",):
        judged = class_indices(classes or data.info.classes, data.info.classes)
        own = torch.arange(n) % len(judged)
        return Requests(judged[own], lambda index: own[index], period=len(judged))
    real, labels = _real(data, n)

    def condition(index: Tensor) -> Condition:
        found = fields(data.conditions(real[index])) | {"label": labels[index]}
        if missing := [name for name in wanted if name not in found]:
            raise UserError(f"The model is conditioned on {missing[0]!r}, which this data does not give.")
        return {name: found[name] for name in wanted}

    return Requests(labels, condition)


def adapted_requests(data: RealData, model: Adapted, wanted: tuple[str, ...], n: int) -> Requests:
    """Pictures are those of random real samples."""
    if not model.pictures:
        return requests(data, wanted, n)
    real, labels = _real(data, n)

    def pixels(index: Tensor) -> Tensor:
        return from_pixels(data.images(real[index])[0].to(model.device))

    def condition(index: Tensor) -> Condition:
        given = {name: value.to(model.device) for name, value in fields(data.conditions(real[index])).items()}
        given |= {"label": labels[index]} | model.derive(pixels(index), given)
        return {name: given[name] for name in wanted}

    return Requests(
        labels,
        condition,
        lambda index, images, y: model.adherence(from_pixels(images), fields(y), pixels(index)),
    )


def requests_of(data: RealData, sweep: Sweep, n: int) -> Requests:
    info, adapted = data.info, adapted_in(sweep.model)
    wanted, classes = sweep.conditions, list(sweep.classes)
    if adapted:  # its base may take conditions and classes that this data lacks
        unused = set(adapted.base.conditions) - set(info.conditions)
        wanted, classes = tuple(c for c in wanted if c not in unused), classes[: len(info.classes)]
    some = not adapted and wanted == ("label",) and set() < set(classes) <= set(info.classes)
    if "label" in wanted and not some and classes != list(info.classes):
        raise UserError(
            "The data's classes are not the model's. Evaluate against the data it was trained on."
        )
    return adapted_requests(data, adapted, wanted, n) if adapted else requests(data, wanted, n, classes)
