"""Which of the evaluations in a run's folder speak for that run."""

from collections.abc import Mapping, Sequence
from typing import Any

from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.finetuning import without_images


def on_own_data(run: Run) -> list[Result]:
    """Return the finished grids of the run's model against the data that it trained on, oldest first.

    A run that trained without images has only other data to be scored against, so there any data counts.
    A grid that is ranked by another figure than the distance does not count.
    """
    if not run.exists():
        return []
    identity = run.describe()
    any_data = identity["data"] is None or without_images(identity["config"]["data"]["path"])
    finished = [result for result in run.results() if result.complete and result.model is None]
    by_distance = [result for result in finished if result.protocol.by_distance]
    return [result for result in by_distance if any_data or result.protocol.reference == identity["data"]]


def own_results(run: Run) -> list[Result]:
    """Return the results of `on_own_data` that scored the run's model alone, with no adapter stacked on."""
    return [result for result in on_own_data(run) if "adapters" not in result.protocol.method]


def authority(result: Result, evaluation: Mapping[str, Any]) -> tuple[bool, bool, int]:
    """Return how far the result can stand for its model; more is better.

    `evaluation` is that section of the model's config. Classes in the reference's shares come first, then
    the config's features, and then as many samples as the config asks for.
    """
    protocol = result.protocol
    return (
        protocol.shares == "reference",
        protocol.features == evaluation["features"],
        min(protocol.n, evaluation["n"]),
    )


def headline(results: Sequence[Result], evaluation: Mapping[str, Any]) -> Result | None:
    """Return the one of a run's `own_results` to show for it: the newest step of those with most authority.

    A method that was given on the command line, other sampling settings and fewer samples come last.
    """

    def preference(result: Result) -> tuple[object, ...]:
        protocol = result.protocol
        own_method = "by" not in protocol.method and not protocol.methods
        as_configured = all(getattr(protocol, key) == evaluation[key] for key in ("steps", "sampler", "seed"))
        return (
            own_method,
            authority(result, evaluation),
            result.step,
            as_configured,
            protocol.n,
            result.updated,
        )

    return max(results, key=preference, default=None)
