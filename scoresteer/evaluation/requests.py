"""The conditions that the grid asks of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scoresteer.adapters.adapted import Adapted, adapted_in
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData, choose, reference_indices
from scoresteer.evaluation.shares import proportional_order
from scoresteer.pixels import from_pixels
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.guide import Steered
from scoresteer.steering.sweep import Sweep


@dataclass(frozen=True)
class Requests:
    """What the n samples are asked to be. It is the same at every scale."""

    labels: Tensor  # (n,), with -1 for none
    condition: Callable[[Tensor], Condition]  # of the samples with these indices
    # (indices, their uint8 images, their condition) -> (B,) figures of how well it was followed
    adherence: Callable[[Tensor, Tensor, Condition], dict[str, Tensor]] = lambda *_: {}


def label_requests(data: RealData, n: int, reference_size: int | None, classes: Sequence[str]) -> Requests:
    """Ask for labels in the shares that they have in the reference, and for none in the unlabelled share.

    `classes` are the model's, if it knows only some of the data's.
    """
    real = data.labels_at(reference_indices(data, reference_size, classes))
    labels = proportional_order((real + 1).bincount(), n) - 1
    given = labels
    if classes:
        known = class_indices(classes, data.info.classes)
        own_index = torch.full((len(data.info.classes),), -1)  # of each of the data's classes, in the model
        own_index[known] = torch.arange(len(known))
        given = own_index[labels]
    return Requests(labels, lambda index: given[index])


def requests(
    data: RealData,
    wanted: tuple[str, ...],
    n: int,
    reference_size: int | None = None,
    classes: Sequence[str] = (),
) -> Requests:
    """Return the `wanted` conditions of n samples: labels by `label_requests`, others from real ones."""
    if not wanted:
        return Requests(torch.full((n,), -1), lambda index: None)
    if wanted == ("label",):
        return label_requests(data, n, reference_size, classes)
    real = choose(data.info.count, n)
    labels = data.labels_at(real)

    def condition(index: Tensor) -> Condition:
        found = fields(data.conditions(real[index])) | {"label": labels[index]}
        missing = [name for name in wanted if name not in found]
        if missing:
            raise UserError(f"The model is conditioned on {missing[0]!r}, which this data does not give.")
        return {name: found[name] for name in wanted}

    return Requests(labels, condition)


def image_requests(data: RealData, model: Adapted, wanted: tuple[str, ...], n: int) -> Requests:
    """Return the conditions of n random real samples, with the conditioning images that they give."""
    real = choose(data.info.count, n)
    labels = data.labels_at(real)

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


def wanted_conditions(data: RealData, sweep: Sweep) -> tuple[str, ...]:
    """Return the conditions to ask for. An adapter's or a guide's base may take some that the data lacks."""
    adapted = adapted_in(sweep.model)
    of_base = set(adapted.base.conditions) if adapted else set()
    if isinstance(sweep.model, Steered):  # labels are not left out, since all data has them
        of_base |= set(sweep.model.base.conditions) - {"label", sweep.model.guide.field}
    unused = of_base - set(data.info.conditions)
    return tuple(name for name in sweep.conditions if name not in unused)


def class_subset(data: RealData, sweep: Sweep) -> list[str]:
    """Return the sweep's classes if they are only some of the data's, or in another order; else nothing."""
    wanted = wanted_conditions(data, sweep)
    classes = list(sweep.classes)
    adapted = adapted_in(sweep.model)
    if adapted:  # its base's classes come after its own
        classes = classes[: len(data.info.classes)]
    if "label" not in wanted or classes == list(data.info.classes):
        return []
    if adapted or wanted != ("label",) or not classes or not set(classes) <= set(data.info.classes):
        raise UserError(
            "The data's classes are not the model's. Evaluate against the data it was trained on."
        )
    return classes


def requests_of(data: RealData, sweep: Sweep, settings: Evaluation) -> Requests:
    """Return what the grid asks of this sweep."""
    wanted = wanted_conditions(data, sweep)
    classes = class_subset(data, sweep)
    adapted = adapted_in(sweep.model)
    if adapted and adapted.image_adapters:
        return image_requests(data, adapted, wanted, settings.n)
    return requests(data, wanted, settings.n, settings.reference_size, classes)
