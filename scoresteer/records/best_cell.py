"""The cell that `sample` takes, out of everything that has been evaluated."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from scoresteer.records.cells import Cell
from scoresteer.records.ranking import Contender, authority, most_telling
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation

Entry = tuple[Result, Cell]


def winner(
    results: Sequence[Result],
    method: Mapping[str, object],
    step: int,
    evaluation: Evaluation,
    usual: Mapping[str, object],
    lengths: Sequence[float],
    fixed: Mapping[str, object],
) -> dict[str, Any]:
    """Return the scale, the strength and each tried axis of the best cell, or nothing if there is none.

    Results whose figures compare are pooled. Of the pools with the most `authority`, the `most_telling` of
    those nearest to `step` counts. One that never tried the `usual` settings comes last, since its best may
    be worse than those.

    Args:
        results: The evaluations to choose from.
        method: The `Sweep.method` that the cell must have been drawn with.
        step: The step of the weights that will be sampled.
        evaluation: That section of the model's config, with the steps that will be sampled.
        usual: The steps, interval, EMA length and internal scale that `sample` takes with no evaluation.
        lengths: The EMA lengths that the model still has.
        fixed: The axes that the user gave. The cell nearest to them wins.
    """
    pools: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
    for result in _of_method(results, method):
        for cell in result.cells:
            ignores_condition = cell.scale == 0 and fixed.get("scale") != 0
            if cell.ema in (None, *lengths) and not ignores_condition:
                pools[_pool_key(result), authority(result, evaluation)].append((result, cell))
    if not pools:
        return {}

    def is_usual(result: Result, cell: Cell) -> bool:
        axes = result.protocol.axes.keys() & usual.keys()
        return all(getattr(cell, axis) == fixed.get(axis, usual[axis]) for axis in axes)

    def preference(pool: list[Entry]) -> tuple[float, ...]:
        newest, _ = pool[-1]
        tried_usual = any(is_usual(*entry) for entry in pool)
        nearness = -abs(newest.step - step)
        return *authority(newest, evaluation), nearness, tried_usual

    def order(entry: Entry) -> tuple[object, ...]:
        result, cell = entry
        own = _settings(result, cell, usual)
        return [_mismatch(own[axis], value) for axis, value in fixed.items()], result.standing(cell)

    def contender(pool: list[Entry]) -> Contender:
        newest, _ = pool[-1]
        _, best = min(pool, key=order)
        return Contender(newest.protocol.n, newest.updated, best.scale, {cell.scale for _, cell in pool})

    first = max(map(preference, pools.values()))
    equals = [pool for pool in pools.values() if preference(pool) == first]
    result, best = min(equals[most_telling(list(map(contender, equals)))], key=order)
    return {axis: getattr(best, axis) for axis in ("scale", "strength", *result.protocol.axes)}


def _of_method(results: Sequence[Result], method: Mapping[str, object]) -> list[Result]:
    """Return the finished grids of this method, also out of those that compare it with others."""
    as_stored = json.loads(json.dumps(dict(method)))
    found = []
    for result in results:
        if not (result.complete and result.protocol.by_distance):
            continue
        for part in result.each_method():
            varied = {"interval": None} if "interval" in part.protocol.axes else {}
            if part.protocol.method == as_stored | varied:
                found.append(part)
    return found


def _pool_key(result: Result) -> tuple[object, ...]:
    shared = ("features_digest", "reference", "reference_count", "n", "sampler", "shares")
    return result.step, *(getattr(result.protocol, key) for key in shared)


def _settings(result: Result, cell: Cell, usual: Mapping[str, object]) -> dict[str, object]:
    """Return the cell's value on every axis, also on those that its grid did not vary."""
    values = cell.point._asdict()
    values["steps"] = cell.steps or result.protocol.steps
    values["ema"] = cell.ema or usual["ema"]
    if "interval" not in result.protocol.axes:
        values["interval"] = usual["interval"]
    return values


def _mismatch(own: object, wanted: object) -> float:
    if isinstance(own, int | float) and isinstance(wanted, int | float):
        return abs(own - wanted)
    return own != wanted
