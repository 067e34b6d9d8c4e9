"""The cell that `sample` takes, out of everything that has been evaluated."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from scoresteer.records.ranking import authority
from scoresteer.records.result import Cell, Result, standing

Entry = tuple[Result, Cell]


def winner(
    results: Sequence[Result],
    method: dict[str, Any],
    step: int,
    evaluation: Mapping[str, Any],
    usual: Mapping[str, Any],
    lengths: Sequence[float],
    fixed: Mapping[str, Any],
) -> dict[str, Any]:
    """The scale, the strength and each tried axis of the best cell that is nearest to the `fixed` values.

    Results whose figures compare are pooled. Of the pools with the most `authority` under the config's
    `evaluation`, the one nearest to `step` with the largest n counts. One that never tried the `usual` steps,
    interval and ema comes last: its best may be worse than those. Scale 0 ignores what the user asks for, so
    it is never chosen for them.
    """
    pools: dict[tuple[Any, ...], list[Entry]] = {}
    for result in results:
        p = result.protocol
        own = method | ({"interval": None} if "interval" in p.axes else {})
        if result.complete and p.method == json.loads(json.dumps(own)):
            key = result.step, p.features_digest, p.reference, p.reference_count, p.n, p.sampler, p.shares
            cells = [cell for cell in result.cells if cell.ema in (None, *lengths)]
            for cell in (cell for cell in cells if cell.scale or fixed.get("scale") == 0):
                pools.setdefault(key, []).append((result, cell))

    def is_usual(result: Result, cell: Cell) -> bool:
        axes = result.protocol.axes.keys() & usual.keys()
        return all(getattr(cell, axis) == fixed.get(axis, usual[axis]) for axis in axes)

    def preference(pool: list[Entry]) -> tuple[float, ...]:
        result, tried = pool[-1][0], any(is_usual(*entry) for entry in pool)
        lacking = [-value for value in authority(result, evaluation)]
        return *lacking, abs(result.step - step), not tried, -result.protocol.n, -result.updated

    def mismatch(result: Result, cell: Cell) -> list[float]:
        own = cell.point._asdict() | {
            "steps": cell.steps or result.protocol.steps,
            "ema": cell.ema or usual["ema"],
        }
        if "interval" not in result.protocol.axes:
            own["interval"] = usual["interval"]
        pairs = [(own[axis], value) for axis, value in fixed.items()]
        return [abs(a - b) if isinstance(a, int | float) else a != b for a, b in pairs]

    if not pools:
        return {}
    pool = min(pools.values(), key=preference)
    result, best = min(pool, key=lambda entry: (mismatch(*entry), standing(entry[1])))
    return {axis: getattr(best, axis) for axis in ("scale", "strength", *result.protocol.axes)}
