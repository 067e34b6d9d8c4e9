"""The model card of an export."""

import re
from collections.abc import Sequence
from pathlib import Path

from scoresteer.adapters import Adapter, IPAdapter
from scoresteer.models.stored import EXPORT_INDEX, Stored
from scoresteer.models.tasks import task_of
from scoresteer.records.display.columns import columns
from scoresteer.records.display.words import caption
from scoresteer.records.result import Result
from scoresteer.settings.config import Config


def escaped(text: str) -> str:
    """Return the text as Markdown that shows it as it is: markup and line breaks become character codes."""
    return re.sub(r"[\\`*_\[\]<>&|#!~$\x00-\x1f\x7f-\x9f]", lambda match: f"&#{ord(match[0])};", text)


def quoted(name: str) -> str:
    """Return a name as Markdown: as code if it is a plain one, and otherwise escaped."""
    return f"`{name}`" if re.fullmatch(r"[\w ./:+=@-]+", name) else f'"{escaped(name)}"'


def adapter_notes(adapter: Adapter, loader: str | None) -> list[str]:
    """Return how the adapter loads without scoresteer, by the code `loader`, and what it then lacks."""
    notes = []
    if loader:
        notes.append(f"With diffusers:\n\n```python\n{loader}\n```\n")
        learned = [name for name in adapter.conditions if name in ("label", "vector")]
        if learned:
            notes.append(
                f"Loaded that way it has no {' or '.join(learned)} input, and acts as for a null one.\n"
            )
        if adapter.fade:
            notes.append(
                f"Above the noise level {adapter.fade:g}, its strength must be {adapter.fade:g} / level.\n"
            )
    if isinstance(adapter, IPAdapter):
        vision = adapter.encoder.vision
        encoder = f"{quoted(Path(vision.name).name)} at {vision.side} pixels"
        notes.append(f"Its input is the embedding of the prompt image by {encoder}.\n")
    return notes


def _needs(config: Config, folders: Sequence[str]) -> list[str]:
    """Return what the card says of the other models that this one is built on."""
    notes = []
    if config.base:
        step = f" at step {config.base_step:,}" if config.base_step else ""
        digest = f", which has the digest {quoted(config.base_digest)}" if config.base_digest else ""
        notes.append(f"Its base is {quoted(config.base)}{step}{digest}.\n")
    if folders:
        names = ", ".join(map(quoted, folders))
        notes.append(f"It needs these folders, or links to them, seen from this one: {names}.\n")
    return notes


def _table(result: Result) -> list[str]:
    table = columns(result)
    rows = [list(table), ["---"] * len(table), *zip(*table.values(), strict=True)]
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in rows]
    return [*lines, f"\n{escaped(caption(result))} Scale: {escaped(result.convention)}.\n"]


def model_card(stored: Stored, folders: Sequence[str], notes: Sequence[str]) -> str:
    """Return the README of an export, which needs these `folders` beside it and has these further `notes`."""
    config = stored.config
    image = task_of(config).image_condition
    conditions = dict.fromkeys(
        name for name in (*stored.signature.conditions, image) if name and name != "pixels"
    )
    option = f" --{image.replace('_', '-')} IMAGE" if image else ""
    size = sum(weight.numel() for weight in stored.weights.values())
    trained = f" after {stored.step:,} steps" if stored.step else ""
    shape = "x".join(map(str, stored.signature.shape))
    lines = [
        "---\nlibrary_name: scoresteer\ntags: [diffusion]\n---\n",
        f"# A scoresteer {quoted(config.task)} model\n",
        f"{size:,} averaged weights{trained}, for samples of shape {shape}, "
        f"conditioned on {' and '.join(map(quoted, conditions)) or 'nothing'}. "
        f"`{EXPORT_INDEX}` has the settings and class names.\n",
        f"```\nscoresteer sample THIS_FOLDER --out samples --n 64{option}\n```\n",
        *_needs(config, folders),
        *notes,
        *task_of(config)(config).card_notes(),
    ]
    for result in stored.results:
        lines += _table(result)
    return "\n".join(lines)
