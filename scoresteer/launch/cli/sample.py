"""`scoresteer sample`."""

import json as jsonlib
from pathlib import Path
from typing import Annotated

import typer

from scoresteer.errors import UserError
from scoresteer.launch import processes
from scoresteer.launch.cli import options as shared
from scoresteer.launch.startup import heavy_imports
from scoresteer.settings import adaptation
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
    changes = shared.given(Sampling, locals())
    options = shared.method_options(option)
    stack = adaptation.stacked(adapter)
    cell = {"scale": scale, "strength": strength and adaptation.checked(strength), "ema": ema}
    if scale is not None and not 0 <= scale < float("inf"):
        raise UserError(f"--scale {scale:g}: it should be at least 0 (0 is unconditional, 1 conditional).")
    with processes.joined(Trainer.given({"devices": devices})) as layout:
        with heavy_imports():
            from scoresteer.jobs.sampling import write_samples
            from scoresteer.models.steering import steerings
        [how] = steerings(method, reward, guide, options)
        changes = how.sampling_settings(changes)
        asked = {"label": label or [], "text": prompt or [], "vector": vector or []}
        asked |= {
            "control": control or [],
            "control_map": control_map or [],
            "prompt_image": prompt_image or [],
        }
        summary = write_samples(model, step, out, asked, cell, changes, layout.device, how, stack, npz)
    if processes.rank() == 0:
        what, seen = ("images", "sheet.png") if (out / "sheet.png").exists() else ("samples", "samples.npz")
        done = f"Wrote {summary['n']:,} {what} at scale {summary['cell']}; see {out / seen}."
        done += "".join(f"\n{name}: {value:.4g}" for name, value in summary.get("figures", {}).items())
        print(jsonlib.dumps(summary, indent=2) if json else printable(done))
