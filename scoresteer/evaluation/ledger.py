"""A result on disk: its file, and beside it the sheets and what pairing and searching need."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch

from scoresteer.evaluation.drawing import ADHERENCE, Drawing, Draws
from scoresteer.evaluation.estimates import Estimate
from scoresteer.evaluation.reference import Reference
from scoresteer.evaluation.search import extrapolated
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
        scores = measured.scores()
        expected = extrapolated(measured.estimates["distance"], measured.distance_bias, n, whole)
        estimates = measured.estimates | {"distance": expected}
        _write(self._influences(point, n), {name: vars(estimate) for name, estimate in estimates.items()})
        layout = self.drawing.layout
        filled = (layout >= 0) & (layout < n)
        table = draws["previews"][torch.searchsorted(draws["previewed"], layout * filled)]
        save_sheet(self.result.sheet(self.folder, point), table, filled)
        seconds += time.perf_counter() - started
        return Cell(**dict(scores), **point._asdict(), dropped_at=n if n < whole else None, seconds=seconds)

    def estimates(self, point: Point, n: int) -> dict[str, Estimate]:
        """Those that `score` saved. Format 1 saved none."""
        path = self._influences(point, n)
        return {name: Estimate(**fields) for name, fields in _read(path).items()} if path.exists() else {}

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

    def pieces(self, point: Point) -> dict[int, Path]:
        """What a search has drawn so far, in this job or in one that was cut short, by where each ends."""
        paths = (self.beside / "draws" / self.result.weights / point.stem).glob("*.pt")
        return dict(sorted((int(path.stem), path) for path in paths))

    def keep(self, point: Point, stop: int, draws: Draws) -> None:
        _write(self.beside / "draws" / self.result.weights / point.stem / f"{stop}.pt", draws)

    def drawn(self, point: Point) -> Draws:
        """The pieces joined, holding only one of them at a time beside the whole."""
        pieces, shown, draws, start = self.pieces(point), [], {}, 0
        for stop, path in pieces.items():
            if "previews" in (piece := _read(path)):
                shown.append((piece.pop("previews"), piece.pop("previewed")))
            for name, part in piece.items():
                if name not in draws:
                    draws[name] = part.new_empty(max(pieces), *part.shape[1:])
                draws[name][start:stop] = part
            start = stop
        draws["previews"], draws["previewed"] = map(torch.cat, zip(*shown, strict=True))
        return draws

    def _influences(self, point: Point, n: int) -> Path:
        return self.beside / "influences" / f"{self.result.weights}-{point.stem}-n-{n}.pt"


def saved(result: Result, folder: Path) -> Result:
    result.format_version, result.complete = RESULT_VERSION, result.complete or not result.to_do
    write_json(folder / f"{result.name}.json", result.model_dump())
    return result


def _write(path: Path, values: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save(values, file)


def _read(path: Path) -> dict[str, Any]:
    return torch.load(path, weights_only=True)
