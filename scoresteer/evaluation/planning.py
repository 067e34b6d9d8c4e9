"""From settings and sweeps to the result that a grid will fill, or the reason why they do not fit."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from scoresteer.adapters.adapted import adapted_in
from scoresteer.errors import UserError, suggest
from scoresteer.evaluation.data import RealData, reference_indices
from scoresteer.evaluation.drawing import Candidate
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.requests import class_subset, wanted_conditions
from scoresteer.networks.identity import model_digest
from scoresteer.records.display.columns import GAP
from scoresteer.records.figures import ADHERENCE, FIGURES, built_in
from scoresteer.records.protocol import Axes, MethodProtocol, MetricProtocol, Protocol
from scoresteer.records.result import MethodScales, Result
from scoresteer.settings.evaluation import no_such_average
from scoresteer.steering.internal import require_weak_head

MOST_CELLS = 1000
MOST_METHODS = 20  # each two are compared
TOO_FEW = "Evaluation needs at least two real images. Set evaluation.every=0 to do without."
HEADINGS = ("method", "scale", "internal scale", "strength", "steps", "interval", "EMA", "n", GAP)


class Judge(NamedTuple):
    """What the samples of every cell are measured with."""

    data: RealData
    features: Features
    metrics: Mapping[str, MetricProtocol]
    rank_by: str


def plan(judge: Judge, candidates: Sequence[Candidate], step: int) -> Result:
    """Return the result with no cells yet."""
    if len(candidates) > MOST_METHODS:
        raise UserError(f"A grid may compare at most {MOST_METHODS} methods. Give fewer.")
    if sum(map(_count_cells, candidates)) > MOST_CELLS:
        raise UserError(f"A grid may have at most {MOST_CELLS:,} cells. Give fewer values on its axes.")
    first = candidates[0]
    result = Result(
        step=step,
        weights=model_digest(first.sweep.model),
        protocol=_protocol(judge, first),
        strengths=list(first.settings.strengths),
        **dict(_scales(first)),
    )
    _check_metrics(result.protocol)
    if len(candidates) == 1:
        return result
    _check_same_requests(judge.data, candidates)
    return _with_methods(result, candidates)


def _protocol(judge: Judge, candidate: Candidate) -> Protocol:
    settings = candidate.settings
    classes = class_subset(judge.data, candidate.sweep)
    count = len(reference_indices(judge.data, settings.reference_size, classes))
    if count < 2:
        raise UserError(TOO_FEW)
    return Protocol(
        features=judge.features.name,
        features_digest=judge.features.digest,
        reference=judge.data.info.fingerprint,
        reference_count=count,
        classes=sorted(classes),
        shares="reference",
        n=settings.n,
        steps=max(settings.step_counts, default=settings.steps),
        seed=settings.seed,
        search=settings.search,
        metrics=dict(judge.metrics),
        rank_by=judge.rank_by,
        **dict(_method_protocol(candidate)),
    )


def _method_protocol(candidate: Candidate) -> MethodProtocol:
    axes = _axes(candidate)
    method = dict(candidate.sweep.method)
    if "interval" in axes:
        method["interval"] = None
    if candidate.settings.search:  # a search cannot be extended, so its scales are part of its protocol
        axes["scale"] = _scales(candidate).scales
        axes["strength"] = candidate.settings.strengths
    values = {"method": method, "sampler": candidate.settings.sampler, "axes": axes}
    return MethodProtocol.model_validate(json.loads(json.dumps(values)))  # as they will be when read back


def _scales(candidate: Candidate) -> MethodScales:
    sweep = candidate.sweep
    scales = list(candidate.settings.scales) if sweep.only is None else [sweep.only]
    return MethodScales(convention=sweep.convention, scales=scales, neutral_scale=sweep.neutral_scale)


def _axes(candidate: Candidate) -> dict[str, Sequence[object]]:
    """Return those of the steps, intervals, EMA lengths and internal scales that the settings vary."""
    sweep = candidate.sweep
    settings = candidate.settings
    if settings.strengths != (1.0,) and not adapted_in(sweep.model):
        raise UserError("This model has no adapter, so leave out the strengths.")
    if settings.intervals and (sweep.only is not None or not sweep.has_interval):
        raise UserError("This model's guidance has no interval, so leave out the intervals.")
    kept = candidate.variants.lengths if candidate.variants else ()
    lengths = sorted(kept) if settings.ema_lengths == "all" else settings.ema_lengths
    unknown = [length for length in lengths if length not in kept]
    if unknown:
        raise no_such_average(unknown[0], kept)
    axes: dict[str, Sequence[object]] = {
        "steps": settings.step_counts,
        "interval": settings.intervals,
        "ema": lengths,
    }
    if candidate.variants is None and any(axes.values()):
        raise UserError("To vary the steps or the interval, give the grid its `variants` too.")
    if settings.internal_scales != (1.0,):
        require_weak_head(sweep.model)
        axes["internal_scale"] = settings.internal_scales
    return {name: values for name, values in axes.items() if values}


def _count_cells(candidate: Candidate) -> int:
    axes = [*_axes(candidate).values(), _scales(candidate).scales, candidate.settings.strengths]
    return math.prod(map(len, axes))


def _check_metrics(protocol: Protocol) -> None:
    taken = {*HEADINGS, *map(protocol.title, FIGURES), "__metadata__"}  # safetensors keeps the last
    for name in protocol.metrics:
        if built_in(name) or name in taken:
            raise UserError(f"The grid already has a column {name!r}. Give your metric another name.")


def check_ranking(rank_by: str, metrics: Mapping[str, MetricProtocol]) -> None:
    """Refuse a figure that cannot rank the cells."""
    if built_in(rank_by):
        return
    if rank_by not in metrics:
        choices = [*FIGURES, *metrics, *ADHERENCE]
        raise UserError(f"There is no figure {rank_by!r} to rank by. {suggest(rank_by, choices)}")
    if metrics[rank_by].higher_is_better is None:
        raise UserError(f"To rank by {rank_by!r}, set higher_is_better to True or False in its class.")


def _check_same_requests(data: RealData, candidates: Sequence[Candidate]) -> None:
    """Cells can be paired only if sample i is asked for the same in all of them."""
    asked = [(wanted_conditions(data, each.sweep), class_subset(data, each.sweep)) for each in candidates]
    for candidate, own in zip(candidates, asked, strict=True):
        if own != asked[0]:
            raise UserError(
                f"The methods {candidates[0].label} and {candidate.label} take different conditions or "
                "classes, so their samples cannot be paired. Evaluate them one at a time."
            )


def _with_methods(result: Result, candidates: Sequence[Candidate]) -> Result:
    """Return the plan of the first method with all the methods as an axis."""
    protocols = {each.label: _method_protocol(each) for each in candidates}
    scales = {each.label: _scales(each) for each in candidates}
    shared: dict[str, JsonValue] = {"name": ", ".join(protocols)}
    if "adapters" in result.protocol.method:
        shared["adapters"] = result.protocol.method["adapters"]
    axes: Axes = {"method": list(protocols)}
    for protocol in protocols.values():
        for axis, values in protocol.axes.items():
            merged = axes.setdefault(axis, [])
            merged += [value for value in values if value not in merged]
    samplers = dict.fromkeys(protocol.sampler for protocol in protocols.values())
    changes = {"methods": protocols, "method": shared, "axes": axes, "sampler": ", ".join(samplers)}
    return result.model_copy(
        update={
            "protocol": result.protocol.model_copy(update=changes),
            "methods": scales,
            "scales": sorted({scale for own in scales.values() for scale in own.scales}),
            "convention": "; ".join(f"{label}: {own.convention}" for label, own in scales.items()),
            "neutral_scale": None,
        }
    )


def continued(planned: Result, earlier: Result) -> Result:
    """Return an earlier job's result of the same model and protocol, with the planned scales added."""
    earlier.scales = sorted({*planned.scales, *(cell.scale for cell in earlier.cells)})
    earlier.strengths = planned.strengths
    earlier.neutral_scale = planned.neutral_scale
    for label, own in planned.methods.items():
        done = [cell.scale for cell in earlier.cells if cell.method == label]
        earlier.methods[label].scales = sorted({*own.scales, *done})
    return earlier
