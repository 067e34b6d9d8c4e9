"""A model to give away: its averaged weights, what rebuilds it, and how it scored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from scoresteer import trusted
from scoresteer.adapters import IPAdapter
from scoresteer.adapters.layouts import save_tensors, write_stock
from scoresteer.errors import UserError
from scoresteer.evaluation.tables import caption, columns
from scoresteer.files import write_json, write_text
from scoresteer.launch import bases, places
from scoresteer.launch.config import Config
from scoresteer.launch.loading import (
    EXPORT_INDEX,
    EXPORT_WEIGHTS,
    open_model,
    read_stored,
    results_of,
    with_average,
)
from scoresteer.networks.pretrained import Pipeline
from scoresteer.networks.weights import digest
from scoresteer.records.result import Result
from scoresteer.records.run import FORMAT_VERSION
from scoresteer.settings.adaptation import TASKS

# They describe the owner's machines, and loading needs none of them.
PRIVATE = ("data", "reward", "slurm", "wandb", "nightly", "checkpoint", "trainer")


def write_export(
    source: Path, step: int | None, out: Path, merge: bool = False, ema: float | None = None
) -> int:
    """Returns the step that was exported."""
    stored, run = read_stored(source, step)
    if stored is None:
        raise UserError(
            f"{source} is not a run. Give the --out folder of `train`, or one of its checkpoints."
        )
    stored = with_average(stored, ema)
    if run:  # the base may have moved since the checkpoint
        stored["config"]["base"] = run.describe()["config"].get("base")
    adapter, notes = None, []
    if stored["config"]["task"] in TASKS:
        model = open_model(
            source, stored["step"] if run and source.is_dir() else None, torch.device("cpu"), ema
        ).model
        [adapter] = model.stack
    config = Config(**stored["config"])
    if merge and (not hasattr(adapter, "merge_into") or config.lora.merged):
        raise UserError(
            f"Only a LoRA or a full fine-tuning can be merged, and only once. Leave out --merge for {source}."
        )
    if adapter and merge and not adapter.conditions and adapter.fade is None:
        _write_merged(adapter, config, out)
        return stored["step"]
    if merge:  # weights cannot hold its new conditions or its fading, so it stays, on the merged base
        merged = _write_merged(adapter, config, out / "base")
        stored["config"] |= {"base": "./base", "base_step": None, "base_digest": merged}
        stored["config"]["lora"]["merged"] = True
    elif config.base and bases.is_ours(config.base):  # nobody could get it from elsewhere
        name, pinned = bases.source(config)
        write_export(Path(name), pinned, out / "base")
        stored["config"]["base"] = "./base"
    if adapter:
        notes = _adapter_notes(adapter, None if merge else write_stock(adapter, model.base, out))
    _write(stored, out, results_of(run, stored), notes)
    return stored["step"]


def _write(stored: dict[str, Any], out: Path, results: Sequence[Result], notes: Sequence[str]) -> None:
    config = {key: value for key, value in stored["config"].items() if key not in PRIVATE}
    config["model"] = trusted.keep(config["model"], out)
    config["evaluation"] = config["evaluation"] | {"weights": None}
    config["trainer"] = {"precision": stored["config"]["trainer"]["precision"]}
    index = {"format_version": FORMAT_VERSION, "step": stored["step"], "signature": stored["signature"]}
    index |= {"config": config, "results": [result.model_dump() for result in results]}
    places.hide(index)
    save_tensors(out / EXPORT_WEIGHTS, stored["ema"])
    size = sum(value.numel() for value in stored["ema"].values())
    write_text(out / "README.md", _card(index, size, results, notes))
    write_json(out / EXPORT_INDEX, index)  # last: it is what makes the folder an export


def _write_merged(adapter: Any, config: Config, out: Path) -> str:
    """The base with the adapter added to its weights, in the base's own layout. Returns its digest."""
    base, (stored, _) = bases.open_base(config)[0].model, read_stored(*bases.source(config))
    adapter.merge_into(base.network)
    note = f"`{Path(str(config.base)).name}`, with a `{config.task}` run merged into its weights.\n"
    if stored is not None:
        _write(stored | {"ema": {name: base.state_dict()[name] for name in stored["ema"]}}, out, [], [note])
        return digest(base.state_dict())
    pipeline = Pipeline(str(config.base))
    place = pipeline.place("transformer" if (pipeline.folder / "transformer").is_dir() else "unet")

    def unwanted(folder: str, names: list[str]) -> list[str]:
        weights = ("diffusion_pytorch_model",) if Path(folder) == place else ()
        return [name for name in names if name.startswith((".", *weights)) or Path(folder, name) == out]

    shutil.copytree(pipeline.folder, out, ignore=unwanted, copy_function=shutil.copyfile, dirs_exist_ok=True)
    base.network.to(memory_format=torch.contiguous_format).save_pretrained(
        out / place.relative_to(pipeline.folder)
    )
    for file in [out / "model_index.json", *out.glob("config.json"), *out.glob("*/config.json")]:
        if (settings := pipeline.config(file)).pop("_name_or_path", None):  # where its owner kept it
            write_json(file, settings)
    index = pipeline.config(out / "model_index.json")
    if any(index.get("safety_checker", ())) and not (out / "safety_checker").exists():  # it is not downloaded
        absent = {"safety_checker": [None, None], "requires_safety_checker": False}
        write_json(out / "model_index.json", index | absent)
        note += "\nIt lacks the base's safety checker: pass that to `from_pretrained` as `safety_checker`.\n"
    write_text(out / "README.md", f"---\nlibrary_name: diffusers\ntags: [diffusion]\n---\n\n{note}")
    return digest(base.state_dict())


def _adapter_notes(adapter: Any, loader: str | None) -> list[str]:
    notes = []
    if loader:
        notes.append(f"With diffusers:\n\n```python\n{loader}\n```\n")
    if loader and (learned := [name for name in adapter.conditions if name in ("label", "vector")]):
        notes.append(f"Loaded that way it has no {' or '.join(learned)} input, and acts as for a null one.\n")
    if loader and adapter.fade:
        notes.append(
            f"Above the noise level {adapter.fade:g}, its strength must be {adapter.fade:g} / level.\n"
        )
    if isinstance(adapter, IPAdapter):
        vision = adapter.encoder.vision
        encoder = f"`{Path(vision.name).name}` at {vision.side} pixels"
        notes.append(f"Its input is the embedding of the prompt image by {encoder}.\n")
    return notes


def _needs(index: dict[str, Any]) -> list[str]:
    """What the card says of the other models that this one is built on."""
    config, notes = index["config"], []
    if config.get("base"):
        pinned = f", whose weights have the digest `{config['base_digest']}`" * bool(
            config.get("base_digest")
        )
        notes.append(f"Its base is `{config['base']}`{pinned}.\n")
    if index.get("places"):
        notes.append("Where a name starts with `../`, put that model, or a link to it, beside this folder.\n")
    return notes


def _card(index: dict[str, Any], size: int, results: Sequence[Result], notes: Sequence[str]) -> str:
    signature, task = index["signature"], index["config"]["task"]
    picture = {"controlnet": ["control"], "ip-adapter": ["prompt_image"]}.get(task, [])
    conditions = dict.fromkeys(name for name in (*signature["conditions"], *picture) if name != "pixels")
    option = "".join(f" --{name.replace('_', '-')} IMAGE" for name in picture)
    lines = [
        "---\nlibrary_name: scoresteer\ntags: [diffusion]\n---\n",
        f"# A scoresteer `{task}` model\n",
        f"{size:,} averaged weights after {index['step']:,} steps, for samples of shape "
        f"{'x'.join(map(str, signature['shape']))}, "
        f"conditioned on {' and '.join(conditions) or 'nothing'}. "
        f"`{EXPORT_INDEX}` has the settings and class names.\n",
        f"```\nscoresteer sample THIS_FOLDER --out samples --n 64{option}\n```\n",
        *_needs(index),
        *notes,
    ]
    for result in results:
        table = columns(result)
        rows = [list(table), ["---"] * len(table), *zip(*table.values(), strict=True)]
        lines += [
            *(f"| {' | '.join(row)} |" for row in rows),
            f"\n{caption(result)} Scale: {result.convention}.\n",
        ]
    return "\n".join(lines)
