"""The model card of an export."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scoresteer.adapters import IPAdapter
from scoresteer.evaluation.report.tables import caption, columns
from scoresteer.models import places
from scoresteer.models.loading import EXPORT_INDEX
from scoresteer.records.result import Result
from scoresteer.settings import finetuning
from scoresteer.settings.config import Config


def escaped(text: str) -> str:
    """Return the text as Markdown that shows it as it is: markup and line breaks become character codes."""
    return re.sub(r"[\\`*_\[\]<>&|#!~$\x00-\x1f\x7f-\x9f]", lambda match: f"&#{ord(match[0])};", text)


def quoted(name: str) -> str:
    """Return a name as Markdown: as code if it is a plain one, and otherwise escaped."""
    return f"`{name}`" if re.fullmatch(r"[\w ./+=@-]+", name) else f'"{escaped(name)}"'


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
        encoder = f"{quoted(Path(vision.name).name)} at {vision.side} pixels"
        notes.append(f"Its input is the embedding of the prompt image by {encoder}.\n")
    return notes


def _needs(index: dict[str, Any]) -> list[str]:
    """What the card says of the other models that this one is built on."""
    config, notes = index["config"], []
    if config.get("base"):
        step = f" at step {config['base_step']:,}" if config.get("base_step") else ""
        digest = (
            f", which has the digest {quoted(config['base_digest'])}" if config.get("base_digest") else ""
        )
        notes.append(f"Its base is {quoted(config['base'])}{step}{digest}.\n")
    if names := places.named(index):
        folders = ", ".join(map(quoted, names))
        notes.append(f"It needs these folders, or links to them, seen from this one: {folders}.\n")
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
        f"conditioned on {' and '.join(map(quoted, conditions)) or 'nothing'}. "
        f"`{EXPORT_INDEX}` has the settings and class names.\n",
        f"```\nscoresteer sample THIS_FOLDER --out samples --n 64{option}\n```\n",
        *_needs(index),
        *notes,
    ]
    for result in results:
        table = columns(result)
        rows = [list(table), ["---"] * len(table), *zip(*table.values(), strict=True)]
        lines += [
            *(f"| {' | '.join(map(escaped, row))} |" for row in rows),
            f"\n{escaped(caption(result))} Scale: {escaped(result.convention)}.\n",
        ]
    return "\n".join(lines)
