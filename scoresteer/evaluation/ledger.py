"""A result on disk: its file, and beside it the sheets and what pairing and searching need."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from scoresteer.evaluation.drawing import ADHERENCE, Drawing, Draws
from scoresteer.evaluation.estimates import Estimate
from scoresteer.evaluation.reference import Reference
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import atomic, write_json
from scoresteer.records.result import RESULT_VERSION, Cell, Gap, Point, Result


class Ledger:
    """Scores draws and writes them down. Only rank 0 calls its methods."""

    def __init__(self, result: Result, folder: Path, drawing: Drawing, real: Reference) -> None:
        self.result, self.folder, self.drawing, self.real = result, folder, drawing, real
        self.beside = folder / result.name

    def score(self, point: Point, draws: Draws, n: int, seconds: float) -> Cell:
        """The cell of the first n draws. Its sheet and its samples' influences are saved."""
        labels, whole = self.drawing.asked.labels[:n], self.result.protocol.n
        features, logits, started = draws["features"][:n], draws["logits"][:n], time.perf_counter()
        measured = self.real.measure(features, logits, labels, self.drawing.features.knows_classes)
        for name in (name for name in draws if name.startswith(ADHERENCE)):
            measured.estimates[name.removeprefix(ADHERENCE)] = Estimate.mean(draws[name][:n]).within(labels)
        scores, distance = measured.scores(), measured.estimates["distance"]
        # Cells that a search compares early are compared by the distance that they would have at the full n.
        expected = replace(distance, value=distance.value - measured.distance_bias * (1 - n / whole))
        estimates = measured.estimates | {"distance": expected}
        _write(self._influences(point, n), {name: _packed(estimate) for name, estimate in estimates.items()})
        layout = self.drawing.layout
        filled = (layout >= 0) & (layout < n)
        table = draws["previews"][torch.searchsorted(draws["previewed"], layout * filled)]
        save_sheet(self.result.sheet(self.folder, point), table, filled)
        seconds += time.perf_counter() - started
        return Cell(**dict(scores), **point._asdict(), dropped_at=n if n < whole else None, seconds=seconds)

    def estimates(self, point: Point, n: int) -> dict[str, Estimate]:
        """Those that `score` saved. Format 1 saved none."""
        stored = _read(self._influences(point, n))
        return {name: Estimate(row[0].item(), row[2:], row[1].item()) for name, row in stored.items()}

    def add(self, *cells: Cell) -> Result:
        """Pair every cell with the best, each on the samples that it has, and save the result."""
        result = self.result
        result.cells += cells
        result.cells.sort(key=lambda c: (c.ema or 0, c.steps or 0, c.interval or (), c.strength, c.scale))
        best = result.best
        for cell in result.cells:
            own, other = (self.estimates(c.point, cell.dropped_at or result.protocol.n) for c in (cell, best))
            gaps = {name: own[name] - other[name] for name in own if name in other and cell is not best}
            cell.versus_best = {name: Gap(difference=g.value, error=g.error()) for name, g in gaps.items()}
        result.rows = [self.drawing.data.info.classes[label] for label in self.drawing.classes]
        result.real_agreement = None if self.real.agreement.isnan() else self.real.agreement.item()
        result.updated = time.time()
        saved(result, self.folder)
        shutil.rmtree(self.beside / "draws", ignore_errors=True)
        return result

    def drawn(self, point: Point) -> Draws:
        """What a search has drawn so far, in this job or in one that was cut short."""
        return _read(self._draws(point))

    def extend(self, point: Point, more: Draws) -> None:
        before = self.drawn(point)
        joined = {name: torch.cat([before[name], more[name]]) for name in before.keys() & more.keys()}
        _write(self._draws(point), before | more | joined)

    def _draws(self, point: Point) -> Path:
        return self.beside / "draws" / f"{self.result.weights}-{point.stem}.safetensors"

    def _influences(self, point: Point, n: int) -> Path:
        return self.beside / "influences" / f"{self.result.weights}-{point.stem}-n-{n}.safetensors"


def saved(result: Result, folder: Path) -> Result:
    result.format_version, result.complete = RESULT_VERSION, result.complete or not result.to_do
    write_json(folder / f"{result.name}.json", result.model_dump())
    return result


def _packed(estimate: Estimate) -> Tensor:
    return torch.cat([estimate.influence.new_tensor([estimate.value, estimate.floor]), estimate.influence])


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as file:
        file.write(safetensors.torch.save(tensors))


def _read(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path) if path.exists() else {}
