"""The model card of an export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scoresteer.adapters import IPAdapter
from scoresteer.evaluation.tables import caption, columns
from scoresteer.launch import places
from scoresteer.launch.config import Config
from scoresteer.launch.loading import EXPORT_INDEX
from scoresteer.records.result import Result
from scoresteer.settings import finetuning


def tuning_notes(config: Config) -> list[str]:
    """How a model that was tuned toward a reward must be sampled to show it."""
    scale, sampling = config.finetuning.scale or 1, config.evaluation
    note = f"It was tuned at the CFG scale {scale:g}, for {sampling.steps} {sampling.sampler} steps.\n"
    return [note] if config.task in finetuning.TASKS else []


def adapter_notes(adapter: Any, loader: str | None) -> list[str]:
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
    if names := places.named(index):
        notes.append(
            f"It needs these folders, or links to them, seen from this one: `{'`, `'.join(names)}`.\n"
        )
    return notes


def model_card(index: dict[str, Any], size: int, results: Sequence[Result], notes: Sequence[str]) -> str:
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
