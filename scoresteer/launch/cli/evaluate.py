"""`scoresteer evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.startup import heavy_imports
from scoresteer.settings.adaptation import stacked
from scoresteer.settings.evaluation import Evaluation
from scoresteer.settings.job import Trainer

Methods = Annotated[
    list[str] | None, typer.Option(help=f"{shared.METHOD_HELP} Repeat to compare several on the same noise.")
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE.py:NAME", help="A further column: a function of images, or a torchmetrics Metric."
    ),
]
RankBy = Annotated[
    str, typer.Option(help="The figure that decides the best cell, such as kid or a --metric.")
]
StepCounts = Annotated[str | None, typer.Option(help="Solver steps, or several numbers to try: 10,20.")]
Intervals = Annotated[
    list[str] | None,
    typer.Option(metavar="LOW,HIGH", help="The noise levels to guide at, or `all`. Repeat to try several."),
]
Lengths = Annotated[str | None, typer.Option(help="The EMA lengths to try: 0.02,0.05, or `all`.")]
Out = Annotated[Path | None, typer.Option(help="Folder for the results and the report; by default the run.")]


def evaluate(
    model: shared.ModelName,
    scales: Annotated[str | None, shared.option(Evaluation, "scales")] = None,
    internal_scales: Annotated[str | None, shared.option(Evaluation, "internal_scales")] = None,
    strengths: Annotated[str | None, shared.option(Evaluation, "strengths")] = None,
    adapter: shared.Adapters = None,
    n: Annotated[int | None, shared.option(Evaluation, "n")] = None,
    method: Methods = None,
    reward: shared.Reward = None,
    guide: shared.Guide = None,
    option: shared.MethodOptions = None,
    metric: Metrics = None,
    rank_by: RankBy = "distance",
    steps: StepCounts = None,
    sampler: shared.Sampler = None,
    interval: Intervals = None,
    ema: Lengths = None,
    search: Annotated[bool | None, shared.option(Evaluation, "search")] = None,
    seed: shared.Seed = None,
    features: shared.Features = None,
    weights: shared.Weights = None,
    reference_size: shared.ReferenceSize = None,
    data: Annotated[str | None, typer.Option(help="Shards of real images; by default the run's.")] = None,
    out: Out = None,
    step: shared.Step = None,
    batch_size: shared.BatchSize = None,
    devices: shared.Devices = "auto",
    json: shared.Json = False,
) -> None:
    """Score a model at each cell of a grid. Options not given are those of the run's config."""
    options = shared.method_options(option)
    adapters = stacked(adapter)
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.jobs import evaluation
        result = evaluation.evaluate(
            model,
            data=data,
            out=out,
            scales=scales,
            methods=method,
            n=n,
            features=features,
            metrics=metric,
            rank_by=rank_by,
            reward=reward,
            guide=guide,
            options=options,
            adapters=adapters,
            internal_scales=internal_scales,
            strengths=strengths,
            steps=steps,
            sampler=sampler,
            intervals=interval,
            ema=ema,
            search=search,
            seed=seed,
            weights=weights,
            reference_size=reference_size,
            step=step,
            batch_size=batch_size,
            device=layout.device,
        )
    if processes.rank() == 0:
        shared.show_result(result, result.report, json)
