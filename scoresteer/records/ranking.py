"""Which of the evaluations in a run's folder speak for that run."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.evaluation import Evaluation, reference_limit
from scoresteer.settings.finetuning import without_images


def on_own_data(run: Run, results: Sequence[Result] | None = None) -> list[Result]:
    """Return the finished grids of the run's model against the data that it trained on, oldest first.

    A run that trained without images has only other data to be scored against, so there any data counts.
    A grid that is ranked by another figure than the distance does not count.
    Give `results` if `run.results()` has been read already.
    """
    if not run.exists():
        return []
    identity = run.describe()
    any_data = identity["data"] is None or without_images(identity["config"]["data"]["path"])
    if results is None:
        results = run.results()
    finished = [result for result in results if result.complete and result.model is None]
    by_distance = [result for result in finished if result.protocol.by_distance]
    return [result for result in by_distance if any_data or result.protocol.reference == identity["data"]]


def own_results(run: Run, results: Sequence[Result] | None = None) -> list[Result]:
    """Return the results of `on_own_data` that scored the run's model alone, with no adapter stacked on."""
    return [result for result in on_own_data(run, results) if "adapters" not in result.protocol.method]


def authority(result: Result, evaluation: Evaluation) -> tuple[float, ...]:
    """Return how far the result can stand for the model whose config has this section; more is better.

    Classes in the reference's shares come first. Then come the config's features and sampler, and as many
    samples and real images as it asks for.
    """
    protocol = result.protocol
    return (
        protocol.shares == "reference",
        protocol.features == evaluation.features,
        min(protocol.n, evaluation.n),
        min(protocol.reference_count, reference_limit(evaluation.reference_size)),
        protocol.sampler == evaluation.sampler,
        "steps" in protocol.axes or protocol.steps == evaluation.steps,
    )


class Contender(NamedTuple):
    """One grid, or several whose figures compare."""

    n: int
    updated: float
    best_scale: float
    scales: Collection[float]


def most_telling(grids: Sequence[Contender]) -> int:
    """Return the index of the grid that counts, of some that differ only in their samples and their scales.

    A later or larger one counts if it also tried the scale that was best so far. Otherwise nothing shows that
    its own best is better, since their figures do not compare.
    """
    chosen, *others = sorted(range(len(grids)), key=lambda k: (grids[k].n, grids[k].updated))
    for k in others:
        if grids[chosen].best_scale in grids[k].scales:
            chosen = k
    return chosen


def headline(results: Sequence[Result], evaluation: Evaluation) -> Result | None:
    """Return the one of a run's `own_results` to show for it: the newest step of those with most authority.

    A method that was given on the command line comes last.
    """

    def preference(result: Result) -> tuple[bool, tuple[float, ...], int, bool]:
        protocol = result.protocol
        own_method = "by" not in protocol.method and not protocol.methods
        return own_method, authority(result, evaluation), result.step, protocol.seed == evaluation.seed

    if not results:
        return None
    first = max(map(preference, results))
    equals = [result for result in results if preference(result) == first]
    return equals[most_telling([Contender(r.protocol.n, r.updated, r.best.scale, r.scales) for r in equals])]
