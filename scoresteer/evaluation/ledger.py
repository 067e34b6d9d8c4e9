"""A result on disk: its file, and beside it the sheets and what pairing and searching need."""

import shutil
import time
from pathlib import Path

import torch
from torch import Tensor

from scoresteer.errors import Damaged, UserError
from scoresteer.evaluation.cache import read_tensors, write_tensors
from scoresteer.evaluation.drawing import PER_IMAGE, Drawing, Draws, joined_previews
from scoresteer.evaluation.estimates import Estimate, Measured
from scoresteer.evaluation.pairing import pair_cells
from scoresteer.evaluation.reference import Reference
from scoresteer.evaluation.search import extrapolated
from scoresteer.evaluation.sheets import save_sheet
from scoresteer.files import write_json
from scoresteer.records.cells import Cell, Point
from scoresteer.records.result import RESULT_VERSION, Result


class Ledger:
    """Scores draws and writes them down. Only rank 0 calls its methods, and only it has the `real` images."""

    def __init__(self, result: Result, folder: Path, drawing: Drawing, real: Reference | None) -> None:
        self.result = result
        self.folder = folder
        self.drawing = drawing
        self._real = real

    @property
    def real(self) -> Reference:
        assert self._real is not None
        return self._real

    def score(self, point: Point, draws: Draws, n: int, seconds: float) -> Cell:
        """Return the cell of the first n draws, and save its sheet and its samples' influences."""
        started = time.perf_counter()
        whole = self.result.protocol.n
        measured = self._measure(point, draws, n)
        distance = extrapolated(measured.estimates["distance"], measured.distance_bias, n, whole)
        estimates = measured.estimates | {"distance": distance}
        write_tensors(_influences(self.result, self.folder, point, n), _flattened(estimates))
        self._save_sheet(point, draws, n)
        return Cell(
            **dict(measured.scores()),
            **point._asdict(),
            dropped_at=n if n < whole else None,
            seconds=seconds + time.perf_counter() - started,
        )

    def _measure(self, point: Point, draws: Draws, n: int) -> Measured:
        protocol = self.result.protocol
        labels = self.drawing.asked.labels[:n]
        knows_classes = self.drawing.features.knows_classes
        measured = self.real.measure(draws["features"][:n], draws["logits"][:n], labels, knows_classes)
        for key, values in draws.items():
            if not key.startswith(PER_IMAGE):
                continue
            name = key.removeprefix(PER_IMAGE)
            if not values.isfinite().all():
                raise UserError(f"{name!r} is NaN or infinite for a sample at scale {point.name}. Mend it.")
            measured.estimates[name] = Estimate.mean(values[:n]).within(labels)
        for name, value in self.drawing.metrics.of_cell(point, is_finished=n == protocol.n).items():
            measured.estimates[name] = Estimate.without_error(value)
        if protocol.rank_by not in measured.estimates:
            raise UserError(
                f"This model and data give no {protocol.rank_by!r} to rank by. "
                f"Choose from: {', '.join(measured.estimates)}."
            )
        return measured

    def _save_sheet(self, point: Point, draws: Draws, n: int) -> None:
        layout = self.drawing.layout
        filled = (layout >= 0) & (layout < n)
        table = draws["previews"][torch.searchsorted(draws["previewed"], layout * filled)]
        save_sheet(self.result.sheet(self.folder, point), table, filled)

    def estimates(self, point: Point, n: int) -> dict[str, Estimate]:
        """Return the estimates that `score` saved for the cell's first n samples."""
        return _unflattened(read_tensors(_influences(self.result, self.folder, point, n)) or {})

    def add(self, *cells: Cell) -> Result:
        """Add the cells, pair all of them again, and save the result."""
        result = self.result
        result.cells += cells
        result.cells.sort(key=self._place)
        pair_cells(result, self.estimates)
        result.rows = [self.drawing.data.info.classes[label] for label in self.drawing.classes]
        result.real_agreement = None if self.real.agreement.isnan() else self.real.agreement.item()
        result.updated = time.time()
        saved(result, self.folder)
        discard_draws(result, self.folder)
        return result

    def _place(self, cell: Cell) -> tuple[object, ...]:
        """Return the key that sorts the rows of the table."""
        method = list(self.result.methods).index(cell.method) if cell.method else 0
        variant = cell.ema or 0, cell.steps or 0, cell.interval or (), cell.strength, cell.internal_scale
        return method, *variant, cell.scale

    def _draws(self, point: Point) -> Path:
        return self.folder / self.result.name / "draws" / self.result.weights / point.stem

    def pieces(self, point: Point) -> dict[int, Path]:
        """Return the files of what a search has drawn so far, by the sample at which each ends."""
        files = self._draws(point).glob("[0-9]*.safetensors")
        return dict(sorted((int(path.stem), path) for path in files))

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
        """Save a piece of a search, which ends at sample `stop`."""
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
        return draws | joined_previews(shown)


def discard_draws(result: Result, folder: Path) -> None:
    """Delete the pieces that a search has saved."""
    shutil.rmtree(folder / result.name / "draws", ignore_errors=True)


def saved(result: Result, folder: Path) -> Result:
    """Write the result's file, and return the result."""
    result.format_version = RESULT_VERSION
    if not result.to_do:
        result.complete = True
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
