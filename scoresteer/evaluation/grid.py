"""The guidance grid: the one implementation behind the callback, `evaluate` and `nightly`."""

import json
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.adapters.adapted import adapted_in
from scoresteer.diffusion.sampling import fitting_batch
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData, to_pixels
from scoresteer.evaluation.features import Features, load_features
from scoresteer.evaluation.progress import Poll, carry_on, in_step
from scoresteer.evaluation.reference import Reference, reference
from scoresteer.evaluation.requests import Requests, adapted_requests, requests
from scoresteer.evaluation.sheets import preview_layout, save_sheet
from scoresteer.files import write_json
from scoresteer.networks.weights import digest
from scoresteer.records.result import Cell, Protocol, Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import Sweep


class Grid:
    """Scores a sweep at each scale against real data. Every rank makes one and calls it; all share the work.

    Making it loads the features, so that a job which cannot have them fails before it trains.
    """

    def __init__(
        self, data: RealData, settings: Evaluation, device: torch.device, poll: Poll = carry_on
    ) -> None:
        self.data, self.settings, self.poll = data, settings, poll
        self.features: Features = load_features(settings.features, settings.weights, data, device)
        self.count = min(settings.reference_size or data.info.count, data.info.count)
        if self.count < 2:
            raise UserError(
                "Evaluation needs at least two real images. Set evaluation.every=0 to do without."
            )

    def protocol(self, sweep: Sweep) -> Protocol:
        stack = {"adapters": model.origin} if (model := adapted_in(sweep.model)) and model.origin else {}
        return Protocol(
            features=self.features.name,
            features_digest=self.features.digest,
            reference=self.data.info.fingerprint,
            reference_count=self.count,
            method=json.loads(json.dumps(sweep.method | stack)),  # as it will be when read back
            **self.settings.model_dump(include={"n", "steps", "sampler", "seed"}),
        )

    def __call__(self, sweep: Sweep, folder: Path, step: int = 0) -> Result:
        """Write each cell to `folder` as it ends. Cells that are there for the same weights are kept."""
        info, adapted = self.data.info, adapted_in(sweep.model)
        wanted, classes = sweep.conditions, list(sweep.classes)
        if adapted:  # its base may take conditions and classes that this data lacks
            unused = set(adapted.base.conditions) - set(info.conditions)
            wanted, classes = tuple(c for c in wanted if c not in unused), classes[: len(info.classes)]
        elif self.settings.strengths != (1.0,):
            raise UserError("This model has no adapter, so leave out the strengths.")
        some = not adapted and wanted == ("label",) and set() < set(classes) <= set(info.classes)
        if "label" in wanted and not some and classes != list(info.classes):
            raise UserError(
                "The data's classes are not the model's. Evaluate against the data it was trained on."
            )
        result = ranks.first(lambda: self._open(sweep, folder, step))
        if not result.missing:
            return result if result.complete else ranks.first(lambda: _saved(result, folder))
        real = reference(self.data, self.features, self.count, self.poll)
        n = self.settings.n
        asked = (
            adapted_requests(self.data, adapted, wanted, n)
            if adapted
            else requests(self.data, wanted, n, classes)
        )
        for scale in result.missing:
            for strength in result.missing_strengths(scale):
                with adapted.at(strength) if adapted else nullcontext():
                    result = self._add_cell(result, folder, sweep, scale, strength, asked, real)
        return result

    def _open(self, sweep: Sweep, folder: Path, step: int) -> Result:
        scales = list(self.settings.scales) if sweep.only is None else [sweep.only]
        weights, protocol = digest(sweep.model.state_dict()), self.protocol(sweep)
        result = Result(
            step=step, weights=weights, convention=sweep.convention, protocol=protocol, scales=scales
        )
        result.strengths = strengths = list(self.settings.strengths)
        path = folder / f"{result.name}.json"
        if path.exists() and (earlier := Result.read(path)).weights == weights:
            return earlier.model_copy(
                update={
                    "scales": sorted({*scales, *(cell.scale for cell in earlier.cells)}),
                    "strengths": strengths,
                }
            )
        return result

    def _add_cell(
        self,
        result: Result,
        folder: Path,
        sweep: Sweep,
        scale: float,
        strength: float,
        asked: Requests,
        real: Reference | None,
    ) -> Result:
        start, (layout, rows) = time.perf_counter(), preview_layout(asked.labels)
        chunk, mine = self.settings.batch_size or fitting_batch(sweep.model), []
        followed: list[dict[str, Tensor]] = []
        finite = True
        for index in in_step(self.settings.n, chunk, self.poll, f"Scale {scale:g}"):
            with torch.no_grad():
                condition = asked.condition(index)
                decoded = sweep.model.decode(sweep.generate(scale, index, condition))
            finite &= bool(decoded.isfinite().all())
            images = to_pixels(decoded.nan_to_num())
            if images.shape[1:] != tuple(self.data.info.image_shape):
                shapes = f"{tuple(images.shape[1:])}, and the data's are {tuple(self.data.info.image_shape)}"
                raise UserError(
                    f"The model's images have shape {shapes}. Evaluate against data of its shape."
                )
            followed.append({k: v.cpu() for k, v in asked.adherence(index, images, condition).items()})
            shown = torch.isin(index, layout)
            mine.append(
                [part.cpu() for part in (*self.features.extract(images), images[shown], index[shown])]
            )
        if ranks.most(not finite):  # on all ranks together, so that they can go on to other work
            raise UserError(
                f"The samples at scale {scale:g} hold NaN or infinity. Lower it, or take more steps."
            )
        parts = [part for rank in ranks.gather(mine) for part in rank]
        followed = [part for rank in ranks.gather(followed) for part in rank]

        def finish() -> Result:
            assert real is not None
            values, logits, previews, previewed = map(torch.cat, zip(*parts, strict=True))
            scores = real.scores(values, logits, asked.labels, self.features.knows_classes)
            adherence = {
                name: torch.cat([part[name] for part in followed]).mean().item() for name in followed[0]
            }
            figures: dict[str, Any] = scores.model_dump() | {
                "adherence": adherence,
                "seconds": time.perf_counter() - start,
            }
            result.cells.append(Cell(scale=scale, strength=strength, **figures))
            result.cells.sort(key=lambda cell: (cell.strength, cell.scale))
            result.rows = [self.data.info.classes[label] for label in rows]
            result.real_agreement = None if real.agreement.isnan() else real.agreement.item()
            result.updated = time.time()
            save_sheet(
                result.sheet(folder, scale, strength),
                previews[torch.searchsorted(previewed, layout)],
                layout >= 0,
            )
            return _saved(result, folder)

        return ranks.first(finish)


def _saved(result: Result, folder: Path) -> Result:
    result.complete = result.complete or not result.missing
    write_json(folder / f"{result.name}.json", result.model_dump())
    return result
