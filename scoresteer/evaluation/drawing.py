"""Drawing the samples of one cell across the ranks, and keeping what the metrics need of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.sampling import fitting_batch
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.progress import Poll, assemble, in_step
from scoresteer.evaluation.requests import requests_of
from scoresteer.evaluation.sheets import preview_layout
from scoresteer.pixels import to_pixels
from scoresteer.records.result import Point
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import Sweep

ADHERENCE = "adherence/"
Draws = dict[str, Tensor]  # features, logits and each adherence by sample; the previews and their indices


class Variants(NamedTuple):
    """How to make a sweep again with other settings, or with another of the model's weight averages."""

    sweep: Callable[[Evaluation, float | None], Sweep]
    lengths: Sequence[float] = ()


class Drawing:
    """Every rank makes one and calls it, and rank 0 gets the draws."""

    def __init__(
        self,
        data: RealData,
        features: Features,
        settings: Evaluation,
        poll: Poll,
        sweep: Sweep,
        variants: Variants | None,
    ) -> None:
        self.data, self.features, self.settings, self.poll = data, features, settings, poll
        self.sweep, self.variants, self.asked = sweep, variants, requests_of(data, sweep, settings)
        self.variant: tuple[object, ...] = (None, settings.interval, None)
        self.layout, self.classes = preview_layout(self.asked.labels)

    def _turn_to(self, point: Point) -> None:
        """Make the point's sweep. One is held at a time, because each may have a model of its own."""
        interval = point.interval if self.settings.intervals else self.settings.interval
        if self.variants and self.variant != (point.steps, interval, point.ema):
            changes = {"steps": point.steps or self.settings.steps, "interval": interval}
            self.sweep = self.variants.sweep(self.settings.model_copy(update=changes), point.ema)
            self.asked = requests_of(self.data, self.sweep, self.settings)
            self.variant = point.steps, interval, point.ema

    def __call__(self, point: Point, start: int, stop: int) -> Draws:
        """The samples numbered from `start` up to `stop`."""
        self._turn_to(point)
        shown: list[tuple[Tensor, Tensor]] = []
        finite = torch.ones((), dtype=torch.bool)

        def chunks() -> Iterator[Draws]:
            size = self.settings.batch_size or fitting_batch(self.sweep.model)
            for index in (start + i for i in in_step(stop - start, size, self.poll, f"Scale {point.name}")):
                condition = self.asked.condition(index)
                decoded = self.sweep.model.decode(self.sweep.generate(point.scale, index, condition))
                finite.logical_and_(decoded.isfinite().all().cpu())
                images = self._checked(to_pixels(decoded.nan_to_num()))
                if (previewed := torch.isin(index, self.layout) | (index == 0)).any():  # 0 fills the gaps
                    shown.append((images[previewed].cpu(), index[previewed]))
                followed = self.asked.adherence(index, images, condition)
                draws = dict(zip(("features", "logits"), self.features.extract(images), strict=True))
                yield draws | {ADHERENCE + name: values for name, values in followed.items()}

        adapted = adapted_in(self.sweep.model)
        with adapted.at(point.strength) if adapted else nullcontext(), torch.no_grad():
            draws = assemble(stop - start, chunks())
        if ranks.most(not finite):  # on all ranks together, so that they can go on to other work
            raise UserError(
                f"The samples at scale {point.name} hold NaN or infinity. Lower it, or take more steps."
            )
        if parts := [part for rank in ranks.gather(shown) for part in rank]:
            draws["previews"], draws["previewed"] = map(torch.cat, zip(*parts, strict=True))
        return draws

    def _checked(self, images: Tensor) -> Tensor:
        if images.shape[1:] != tuple(self.data.info.image_shape):
            shapes = f"{tuple(images.shape[1:])}, and the data's are {tuple(self.data.info.image_shape)}"
            raise UserError(f"The model's images have shape {shapes}. Evaluate against data of its shape.")
        return images
