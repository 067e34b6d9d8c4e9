"""Drawing the samples of one cell across the ranks, and keeping what the metrics need of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.conditions import Condition
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData
from scoresteer.evaluation.fast_sampling import common_batch, fast_sampling
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.own_metrics import OwnMetrics
from scoresteer.evaluation.progress import Poll, assemble, in_step
from scoresteer.evaluation.requests import requests_of
from scoresteer.evaluation.sheets import preview_layout
from scoresteer.pixels import to_pixels
from scoresteer.records.cells import Point
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.internal import internally_guided
from scoresteer.steering.sweep import Sweep

PER_IMAGE = "adherence/"  # starts the names of the figures that have one value for each image
Draws = dict[str, Tensor]  # features, logits and those figures by sample; the previews and their indices


class Variants(NamedTuple):
    """How to make a sweep again with other settings, or with the EMA of another length."""

    sweep: Callable[[Evaluation, float | None], Sweep]
    lengths: Sequence[float] = ()


class Candidate(NamedTuple):
    """One method of a grid. The settings of several may differ only in scales, intervals and sampler."""

    sweep: Sweep
    settings: Evaluation
    variants: Variants | None = None
    label: str = ""


@contextmanager
def at_point(model: nn.Module, point: Point) -> Iterator[None]:
    """Give the model the point's adapter strength and internal scale inside the block."""
    adapted = adapted_in(model)
    at_strength = adapted.at(point.strength) if adapted else nullcontext()
    with at_strength, internally_guided(model, point.internal_scale):
        yield


class Drawing:
    """Draws the samples of any cell. Every rank makes one and calls it, and rank 0 gets the draws.

    `cells` is the number of cells in the grid, which tells whether there is enough work to compile for.
    """

    def __init__(
        self,
        data: RealData,
        features: Features,
        metrics: OwnMetrics,
        poll: Poll,
        candidates: Sequence[Candidate],
        cells: int = 1,
    ) -> None:
        usual = candidates[0].settings
        self.calls = cells * usual.n * usual.steps / ranks.count()
        self.data = data
        self.features = features
        self.metrics = metrics
        self.poll = poll
        self.candidates = {candidate.label: candidate for candidate in candidates}
        self.candidate = candidates[0]
        self.sweep = self.candidate.sweep
        self.variant: tuple[object, ...] = (self.candidate.label, self.candidate.settings, None)
        self.asked = requests_of(data, self.sweep, self.candidate.settings)
        self.layout, self.classes = preview_layout(self.asked.labels)

    def _turn_to(self, point: Point) -> None:
        """Make the point's sweep. One is held at a time, because each may have a model of its own."""
        if point.method:
            self.candidate = self.candidates[point.method]
        usual = self.candidate.settings
        interval = point.interval if usual.intervals else usual.interval
        settings = usual.model_copy(update={"steps": point.steps or usual.steps, "interval": interval})
        variant = (self.candidate.label, settings, point.ema)
        if variant == self.variant:
            return
        if self.candidate.variants and (settings != usual or point.ema):
            self.sweep = self.candidate.variants.sweep(settings, point.ema)
        else:
            self.sweep = self.candidate.sweep
        self.asked = requests_of(self.data, self.sweep, settings)
        self.variant = variant

    def __call__(self, point: Point, start: int, stop: int) -> Draws:
        """Return the draws of the samples numbered from `start` up to `stop`."""
        self._turn_to(point)
        previews: list[tuple[Tensor, Tensor]] = []
        unpooled: list[Tensor] = []
        finite = torch.ones((), dtype=torch.bool)

        def between_batches() -> None:
            self.poll()
            self.metrics.pool(point, unpooled)
            unpooled.clear()

        def chunks() -> Iterator[Draws]:
            size = self.candidate.settings.batch_size or common_batch(self.sweep.model)
            for offsets in in_step(stop - start, size, between_batches, f"Scale {point.name}"):
                index = start + offsets
                condition = self.asked.condition(index)
                decoded = self.sweep.model.decode(self.sweep.generate(point.scale, index, condition))
                finite.logical_and_(decoded.isfinite().all().cpu())
                images = self._checked(to_pixels(decoded.nan_to_num()))
                previewed = torch.isin(index, self.layout) | (index == 0)  # sample 0 fills the sheet's gaps
                if previewed.any():
                    previews.append((images[previewed].cpu(), index[previewed]))
                unpooled.append(images)
                yield self._measured(index, images, condition)

        with at_point(self.sweep.model, point), fast_sampling(self.sweep.model, self.calls), torch.no_grad():
            draws = assemble(stop - start, chunks())
        if ranks.most(not finite):  # on all ranks together, so that they can go on to other work
            raise UserError(
                f"The samples at scale {point.name} hold NaN or infinity. Lower it, or take more steps."
            )
        self.metrics.pool(point, unpooled)
        parts = [part for of_rank in ranks.gather(previews) for part in of_rank]
        return draws | joined_previews(parts)

    def _measured(self, index: Tensor, images: Tensor, condition: Condition) -> Draws:
        features, logits = self.features.extract(images)
        per_image = self.asked.adherence(index, images, condition)
        per_image |= self.metrics.of_images(images, self.asked.labels[index])
        draws = {PER_IMAGE + name: values for name, values in per_image.items()}
        return {"features": features, "logits": logits, **draws}

    def _checked(self, images: Tensor) -> Tensor:
        shape = tuple(images.shape[1:])
        real_shape = tuple(self.data.info.image_shape)
        if shape != real_shape:
            raise UserError(
                f"The model's images have shape {shape}, and the data's are {real_shape}. "
                "Evaluate against data of its shape."
            )
        return images


def joined_previews(parts: Sequence[tuple[Tensor, Tensor]]) -> Draws:
    """Return the draws' entries for these (images, indices), or nothing if there are none."""
    if not parts:
        return {}
    return {
        "previews": torch.cat([images for images, _ in parts]),
        "previewed": torch.cat([indices for _, indices in parts]),
    }
