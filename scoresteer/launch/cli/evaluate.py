"""`scoresteer evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.startup import heavy_imports
from scoresteer.settings.adaptation import stacked
from scoresteer.settings.evaluation import Evaluation
from scoresteer.settings.job import Trainer


def evaluate(
    model: shared.ModelName,
    scales: Annotated[str | None, shared.option(Evaluation, "scales")] = None,
    strengths: Annotated[str | None, shared.option(Evaluation, "strengths")] = None,
    adapter: shared.Adapters = None,
    n: Annotated[int | None, shared.option(Evaluation, "n")] = None,
    method: shared.Method = None,
    reward: shared.Reward = None,
    guide: shared.Guide = None,
    option: shared.MethodOptions = None,
    steps: Annotated[str | None, typer.Option(help="Solver steps, or several numbers to try: 10,20.")] = None,
    sampler: shared.Sampler = None,
    interval: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LOW,HIGH", help="The noise levels to guide at, or `all`. Repeat to try several."
        ),
    ] = None,
    ema: Annotated[
        str | None, typer.Option(help="Lengths of the weight averages to try: 0.02,0.05, or `all`.")
    ] = None,
    search: Annotated[bool | None, shared.option(Evaluation, "search")] = None,
    seed: shared.Seed = None,
    features: shared.Features = None,
    weights: shared.Weights = None,
    reference_size: shared.ReferenceSize = None,
    data: Annotated[str | None, typer.Option(help="Shards of real images; by default the run's.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for results and report; by default the run.")
    ] = None,
    step: shared.Step = None,
    batch_size: shared.BatchSize = None,
    devices: shared.Devices = "auto",
    json: shared.Json = False,
) -> None:
    """Score a model at each cell of a grid. Options not given are those of the run's config."""
    changes = shared.given(Evaluation, locals() | _axes(steps, interval, ema))
    options = shared.method_options(option)
    stack = stacked(adapter)
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.jobs.evaluation import evaluate_model
            from scoresteer.models.steering import steerings
        [how] = steerings(method, reward, guide, options)
        changes = how.grid_settings(changes)
        result, run = evaluate_model(model, step, changes, data, out, layout.device, how, stack)
    if processes.rank() == 0:
        shared.show_result(result, run.report, json)


def _axes(steps: str | None, intervals: list[str] | None, ema: str | None) -> dict[str, Any]:
    """One value sets the plain key, and several its axis. Either replaces the config's axis."""
    changes: dict[str, Any] = {"ema_lengths": ema, "interval": None}
    if steps is not None:
        changes |= {"steps": None, "step_counts": steps} if "," in steps else {"step_counts": ()}
    if intervals:
        changes |= {"intervals": intervals} if intervals[1:] else {"interval": intervals[0], "intervals": ()}
    return changes
