"""`scoresteer score`."""

from pathlib import Path
from typing import Annotated

import rich
import typer

from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.startup import heavy_imports
from scoresteer.settings.job import Trainer


def score(
    images: Annotated[
        Path, typer.Argument(help="A folder, shards, an .npz batch, or anything else that `pack` takes.")
    ],
    reference: Annotated[
        Path,
        typer.Argument(help="The same; an .npz of `mu` and `sigma`; or a run, for its data and features."),
    ],
    features: shared.Features = None,
    weights: shared.Weights = None,
    reference_size: shared.ReferenceSize = None,
    size: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Crop and resize both sets to this side; by default, to IMAGES'."),
    ] = None,
    devices: shared.Devices = "auto",
    json: shared.Json = False,
) -> None:
    """Give FID, KID, precision, recall and IS of a set of images against another."""
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.evaluation.report.tables import scored_table
            from scoresteer.jobs import scoring
        scored = scoring.score(
            images,
            reference,
            features=features,
            weights=weights,
            reference_size=reference_size,
            size=size,
            device=layout.device,
        )
    if processes.rank() > 0:
        return
    if json:
        print(scored.model_dump_json(indent=2))
    else:
        rich.print(scored_table(scored))
