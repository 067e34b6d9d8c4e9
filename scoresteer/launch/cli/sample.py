"""`scoresteer sample`."""

import json as jsonlib
from pathlib import Path
from typing import Annotated

import typer

from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.startup import heavy_imports
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.job import Trainer
from scoresteer.terminal import printable


def sample(
    model: shared.ModelName,
    out: Annotated[Path, typer.Option(help="Gets images/, sheet.png and samples.json.")],
    n: Annotated[int | None, shared.option(Sampling, "n")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(help="A class name or index. By default all, in their shares of the data."),
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A caption. Several are used in turn.")] = None,
    vector: Annotated[list[str] | None, typer.Option(help="Numbers with commas between them.")] = None,
    control: Annotated[
        list[str] | None,
        typer.Option(help="An image, from which a ControlNet makes its control as in training."),
    ] = None,
    control_map: Annotated[list[str] | None, typer.Option(help="A control image, to use as it is.")] = None,
    prompt_image: Annotated[list[str] | None, typer.Option(help="An image for an IP-Adapter.")] = None,
    adapter: shared.Adapters = None,
    strength: Annotated[
        float | None, typer.Option(help="Multiplies every adapter's effect; 0 is the base.")
    ] = None,
    scale: Annotated[
        float | None,
        typer.Option(help="Guidance scale. By default the best found, or the model's usual one."),
    ] = None,
    internal_scale: Annotated[
        float | None,
        typer.Option(help="Scale of internal guidance, by a weak head. By default the best found, or 1."),
    ] = None,
    method: shared.Method = None,
    reward: shared.Reward = None,
    guide: shared.Guide = None,
    option: shared.MethodOptions = None,
    steps: shared.Steps = None,
    sampler: shared.Sampler = None,
    interval: shared.Interval = None,
    ema: shared.Ema = None,
    npz: Annotated[
        bool, typer.Option("--npz", help="Write samples.npz, as ADM's evaluation takes it, and no images/.")
    ] = False,
    seed: shared.Seed = None,
    step: shared.Step = None,
    batch_size: shared.BatchSize = None,
    devices: shared.Devices = "auto",
    json: shared.Json = False,
) -> None:
    """Draw images from a model. What you leave open is taken from the best cell that was evaluated."""
    # Mistakes in these show before torch is imported and the ranks start.
    settings = shared.given(
        Sampling,
        {
            "n": n,
            "steps": steps,
            "sampler": sampler,
            "interval": interval,
            "seed": seed,
            "batch_size": batch_size,
        },
    )
    options = shared.method_options(option)
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.jobs.sampling import write_samples
        samples = write_samples(
            model,
            out,
            label=label,
            prompt=prompt,
            vector=vector,
            control=control,
            control_map=control_map,
            prompt_image=prompt_image,
            adapters=adapter,
            strength=strength,
            scale=scale,
            internal_scale=internal_scale,
            method=method,
            reward=reward,
            guide=guide,
            options=options,
            ema=ema,
            npz=npz,
            step=step,
            device=layout.device,
            **settings,
        )
    if processes.rank() == 0:
        print(jsonlib.dumps(samples.summary(), indent=2) if json else printable(str(samples)))
