"""`scoresteer evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer.launch import cluster
from scoresteer.launch.commands import options as shared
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
    steps: shared.Steps = None,
    sampler: shared.Sampler = None,
    interval: shared.Interval = None,
    seed: shared.Seed = None,
    features: Annotated[str | None, shared.option(Evaluation, "features")] = None,
    weights: Annotated[str | None, shared.option(Evaluation, "weights")] = None,
    reference_size: Annotated[int | None, shared.option(Evaluation, "reference_size")] = None,
    data: Annotated[str | None, typer.Option(help="Shards of real images; by default the run's.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for results and report; by default the run.")
    ] = None,
    step: shared.Step = None,
    batch_size: shared.BatchSize = None,
    devices: shared.Devices = "auto",
    json: shared.Json = False,
) -> None:
    """Score a model at each guidance scale. Options not given are those of the run's config."""
    changes = shared.given(Evaluation, locals())
    how = shared.steering(locals(), changes)
    stack = stacked(adapter)
    with cluster.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.launch.evaluating import evaluate_model
        result, run = evaluate_model(model, step, changes, data, out, layout.device, how, stack)
    if cluster.rank() == 0:
        shared.show_result(result, run.report, json)
