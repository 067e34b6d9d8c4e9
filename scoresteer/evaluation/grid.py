"""The guidance grid: the one implementation behind the callback, `evaluate` and `nightly`."""

import json
import math
import shutil
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.errors import Damaged, UserError
from scoresteer.evaluation.data import RealData, reference_indices
from scoresteer.evaluation.drawing import Drawing, Variants
from scoresteer.evaluation.features import Features, load_features
from scoresteer.evaluation.ledger import Ledger, pairable, saved
from scoresteer.evaluation.progress import Poll, carry_on, exclusive
from scoresteer.evaluation.reference import reference
from scoresteer.evaluation.requests import class_subset
from scoresteer.evaluation.search import next_size, survivors
from scoresteer.networks.identity import model_digest
from scoresteer.records.result import Cell, Point, Protocol, Result
from scoresteer.settings.evaluation import Evaluation, no_such_average
from scoresteer.steering.sweep import Sweep

MOST_CELLS = 1000
PIECE = 2048  # samples per rank that a search draws between saves
TOO_FEW = "Evaluation needs at least two real images. Set evaluation.every=0 to do without."
NO_IMAGES = "Evaluation scores images, and this data holds arrays. Draw samples, and score them yourself."


class Grid:
    """Scores a sweep at each point against real data. Every rank makes one and calls it; all share the work.

    Making it loads the features, so that a job which cannot have them fails before it trains.
    """

    def __init__(
        self, data: RealData, settings: Evaluation, device: torch.device, poll: Poll = carry_on
    ) -> None:
        self.data, self.settings, self.poll = data, settings, poll
        if not data.info.image_shape:
            raise UserError(NO_IMAGES)
        if data.info.count < 2:
            raise UserError(TOO_FEW)
        self.features: Features = load_features(settings.features, settings.weights, data, device)

    def __call__(
        self,
        sweep: Sweep,
        folder: Path,
        step: int = 0,
        variants: Variants | None = None,
        model: str | None = None,
    ) -> Result:
        """Score each cell, and write it to `folder` as it ends.

        Cells that the folder has of the same model are kept, if the sweep is `reusable`. The axes of steps,
        intervals and EMAs need `variants`. `model` names the model, unless the folder is its own run's.
        """
        plan = ranks.first(lambda: self.plan(sweep, step, variants).model_copy(update={"model": model}))
        with exclusive(folder / plan.name / ".lock", self.poll):
            result = ranks.first(lambda: _with_earlier_cells(plan, folder, sweep.reusable))
            if not result.to_do:
                return result if result.complete else ranks.first(lambda: saved(result, folder))
            drawing = Drawing(self.data, self.features, self.settings, self.poll, sweep, variants)
            size = self.settings.reference_size
            real: Any = reference(self.data, self.features, size, self.poll, result.protocol.classes)
            ledger = Ledger(result, folder, drawing, real)
            if self.settings.search:
                return self._search(result, ledger)
            for point in result.to_do:
                result = self._add_cell(result, ledger, point)
            return result

    def protocol(self, sweep: Sweep, variants: Variants | None = None) -> Protocol:
        axes = self._axes(sweep, variants)
        method = sweep.method | ({"interval": None} if "interval" in axes else {})
        classes = class_subset(self.data, sweep)
        count = len(reference_indices(self.data, self.settings.reference_size, classes))
        if count < 2:
            raise UserError(TOO_FEW)
        return Protocol(
            features=self.features.name,
            features_digest=self.features.digest,
            reference=self.data.info.fingerprint,
            reference_count=count,
            classes=sorted(classes),
            shares="reference",
            steps=max(self.settings.step_counts, default=self.settings.steps),
            **json.loads(json.dumps({"method": method, "axes": axes})),  # as they will be when read back
            **self.settings.model_dump(include={"n", "sampler", "seed", "search"}),
        )

    def _scales(self, sweep: Sweep) -> list[float]:
        return list(self.settings.scales) if sweep.only is None else [sweep.only]

    def _axes(self, sweep: Sweep, variants: Variants | None) -> dict[str, Any]:
        settings, kept = self.settings, variants.lengths if variants else ()
        if settings.strengths != (1.0,) and not adapted_in(sweep.model):
            raise UserError("This model has no adapter, so leave out the strengths.")
        if settings.intervals and (sweep.only is not None or not sweep.has_interval):
            raise UserError("This model's guidance has no interval, so leave out the intervals.")
        lengths = sorted(kept) if settings.ema_lengths == "all" else settings.ema_lengths
        for length in set(lengths) - set(kept):
            raise no_such_average(length, kept)
        axes = {"steps": settings.step_counts, "interval": settings.intervals, "ema": lengths}
        if variants is None and any(axes.values()):
            raise UserError("To vary the steps or the interval, give the grid its `variants` too.")
        if settings.search:
            axes |= {"scale": self._scales(sweep), "strength": settings.strengths}
        return {name: values for name, values in axes.items() if values}

    def plan(self, sweep: Sweep, step: int = 0, variants: Variants | None = None) -> Result:
        """The result with no cells yet, or else the reason why the settings do not suit the sweep."""
        result = Result(
            step=step,
            weights=model_digest(sweep.model),
            convention=sweep.convention,
            protocol=self.protocol(sweep, variants),
            scales=self._scales(sweep),
            strengths=list(self.settings.strengths),
        )
        axes = result.protocol.axes | {"scale": result.scales, "strength": result.strengths}
        if math.prod(map(len, axes.values())) > MOST_CELLS:
            raise UserError(f"A grid may have at most {MOST_CELLS:,} cells. Give fewer values on its axes.")
        return result

    def _add_cell(self, result: Result, ledger: Ledger, point: Point) -> Result:
        start, n = time.perf_counter(), result.protocol.n
        draws = ledger.drawing(point, 0, n)
        return ranks.first(lambda: ledger.add(ledger.score(point, draws, n, time.perf_counter() - start)))

    def _search(self, result: Result, ledger: Ledger) -> Result:
        cells: dict[Point, Cell] = {}
        alive, n = result.points, 0
        for point in alive:
            ranks.first(partial(ledger.drop_damaged_pieces, point))
        while n < result.protocol.n:
            n = next_size(len(alive), n, result.protocol.n)
            for point in alive:
                cells[point] = self._grow(ledger, point, n, cells[point].seconds if point in cells else 0)
            alive = ranks.first(partial(_halve, ledger, alive, n))
        return ranks.first(lambda: ledger.add(*cells.values()))

    def _grow(self, ledger: Ledger, point: Point, n: int, seconds: float) -> Cell:
        """The cell at n samples, of which only those that earlier rounds did not draw are drawn."""
        start = time.perf_counter() - seconds
        have, piece = ranks.first(lambda: max(ledger.pieces(point), default=0)), PIECE * ranks.count()
        for first, stop in pairwise([*range(have, n, piece), n]):
            ranks.first(partial(ledger.keep, point, stop, ledger.drawing(point, first, stop)))
        return ranks.first(lambda: ledger.score(point, ledger.drawn(point), n, time.perf_counter() - start))


def _with_earlier_cells(plan: Result, folder: Path, reusable: bool) -> Result:
    """Return the plan with the cells that an earlier job left for the same model and protocol."""
    if not reusable:
        shutil.rmtree(folder / plan.name / "draws", ignore_errors=True)
        return plan
    try:
        earlier = Result.read(folder / f"{plan.name}.json")
    except (FileNotFoundError, Damaged):
        return plan
    if earlier.weights != plan.weights:
        return plan
    earlier.scales = sorted({*plan.scales, *(cell.scale for cell in earlier.cells)})
    earlier.strengths = plan.strengths
    if earlier.to_do:
        earlier.cells = pairable(earlier, folder)
    return earlier


def _halve(ledger: Ledger, points: list[Point], n: int) -> list[Point]:
    return survivors({point: ledger.estimates(point, n)["distance"] for point in points})
