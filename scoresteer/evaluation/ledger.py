"""A result on disk: its file, and beside it the sheets and what pairing and searching need."""

import shutil
import time
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from scoresteer.errors import Damaged
from scoresteer.evaluation.cache import read_tensors, write_tensors
from scoresteer.evaluation.drawing import ADHERENCE, Drawing, Draws
from scoresteer.evaluation.estimates import Estimate
from scoresteer.evaluation.reference import Reference
from scoresteer.evaluation.search import extrapolated
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import write_json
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
        write_tensors(_influences(self.result, self.folder, point, n), _flattened(estimates))
        layout = self.drawing.layout
        filled = (layout >= 0) & (layout < n)
        table = draws["previews"][torch.searchsorted(draws["previewed"], layout * filled)]
        save_sheet(self.result.sheet(self.folder, point), table, filled)
        seconds += time.perf_counter() - started
        return Cell(**dict(scores), **point._asdict(), dropped_at=n if n < whole else None, seconds=seconds)

    def estimates(self, point: Point, n: int) -> dict[str, Estimate]:
        """Return the estimates that `score` saved for the cell's first n samples."""
        return _unflattened(read_tensors(_influences(self.result, self.folder, point, n)) or {})

    def add(self, *cells: Cell) -> Result:
        """Pair every cell with the best, each on the samples that it has, and save the result."""
        result = self.result
        result.cells += cells
        result.cells.sort(key=lambda c: (c.ema or 0, c.steps or 0, c.interval or (), c.strength, c.scale))
        best = result.best
        of_best = cache(partial(self.estimates, best.point))
        for cell in result.cells:
            n = cell.dropped_at or result.protocol.n
            own = self.estimates(cell.point, n)
            other = of_best(n)
            gaps = {name: own[name] - other[name] for name in own if name in other and cell is not best}
            cell.versus_best = {name: Gap(difference=g.value, error=g.error()) for name, g in gaps.items()}
        result.rows = [self.drawing.data.info.classes[label] for label in self.drawing.classes]
        result.real_agreement = None if self.real.agreement.isnan() else self.real.agreement.item()
        result.updated = time.time()
        saved(result, self.folder)
        shutil.rmtree(self.beside / "draws", ignore_errors=True)
        return result

    def _draws(self, point: Point) -> Path:
        return self.beside / "draws" / self.result.weights / point.stem

    def pieces(self, point: Point) -> dict[int, Path]:
        """Return the files of what a search has drawn so far, by the sample at which each ends."""
        return dict(sorted((int(path.stem), path) for path in self._draws(point).glob("[0-9]*.safetensors")))

    def drop_damaged_pieces(self, point: Point) -> None:
        """Keep what an earlier job drew up to its first damaged or missing piece."""
        start = 0
        for stop, path in self.pieces(point).items():
            piece = read_tensors(path)
            if piece and start + len(piece["features"]) == stop:
                start = stop
            else:
                path.unlink()

    def keep(self, point: Point, stop: int, draws: Draws) -> None:
        write_tensors(self._draws(point) / f"{stop}.safetensors", draws)

    def drawn(self, point: Point) -> Draws:
        """Return the pieces joined, holding only one of them at a time beside the whole."""
        pieces = self.pieces(point)
        shown = []
        draws: Draws = {}
        start = 0
        for stop, path in pieces.items():
            piece = read_tensors(path)
            if piece is None:
                raise Damaged(f"{path} was damaged during the search. Run the same command again.")
            if "previews" in piece:
                shown.append((piece.pop("previews"), piece.pop("previewed")))
            for name, part in piece.items():
                if name not in draws:
                    draws[name] = part.new_empty(max(pieces), *part.shape[1:])
                draws[name][start:stop] = part
            start = stop
        draws["previews"], draws["previewed"] = map(torch.cat, zip(*shown, strict=True))
        return draws


def saved(result: Result, folder: Path) -> Result:
    result.format_version, result.complete = RESULT_VERSION, result.complete or not result.to_do
    write_json(folder / f"{result.name}.json", result.model_dump())
    return result


def pairable(result: Result, folder: Path) -> list[Cell]:
    """Return the cells whose influences are still whole, so that new cells can be paired with them."""
    n = result.protocol.n
    return [c for c in result.cells if read_tensors(_influences(result, folder, c.point, c.dropped_at or n))]


def _influences(result: Result, folder: Path, point: Point, n: int) -> Path:
    return folder / result.name / "influences" / f"{result.weights}-{point.stem}-n-{n}.safetensors"


def _flattened(estimates: dict[str, Estimate]) -> dict[str, Tensor]:
    """Return each estimate as one vector: its value, floor and doubt, and then its influences."""
    return {
        name: torch.cat([each.influence.new_tensor([each.value, each.floor, each.doubt]), each.influence])
        for name, each in estimates.items()
    }


def _unflattened(vectors: dict[str, Tensor]) -> dict[str, Estimate]:
    estimates = {}
    for name, vector in vectors.items():
        value, floor, doubt = vector[:3].tolist()
        estimates[name] = Estimate(value, vector[3:], floor, doubt)
    return estimates
