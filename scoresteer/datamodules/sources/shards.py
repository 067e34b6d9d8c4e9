"""Items from existing shards, ours or other people's: to resize them, or to add latents and embeddings."""

from pathlib import Path
from typing import Any

from scoresteer.datamodules.bad import BadSample
from scoresteer.datamodules.foreign import open_dataset
from scoresteer.datamodules.manifest import PICTURES
from scoresteer.datamodules.reader import parse
from scoresteer.datamodules.sources.items import File, Item, Source
from scoresteer.errors import UserError
from scoresteer.settings.data import Data, Fields


def shard_source(path: Path, fields: dict[str, str]) -> Source:
    catalog = open_dataset(str(path), Data(path=str(path), fields=Fields(**fields)))
    manifest, items = catalog.manifest, []
    for split, listing in manifest.splits.items():
        index = catalog.index(split)
        for number, (shard, label, *spans) in enumerate(index.tolist()):
            tar = listing.shards[shard].name
            name = f"sample {number} in {tar}"
            parts: dict[str, Any] = {}
            for role, span in zip((index.dtype.names or ())[2:], spans, strict=True):
                if role in PICTURES and span[0]:
                    parts[role] = File(name, tar, span)
                elif role in ("caption", "vector") and span[1]:
                    parts[role] = _parsed(role, File(name, tar, span), manifest.json_keys.get(role))
            items.append(
                Item(name, label=manifest.classes[label] if label >= 0 else None, split=split, **parts)
            )
    return Source(items, manifest.classes)


def _parsed(role: str, member: File, key: str | None) -> Any:
    try:
        return parse(role, member.read(), key)
    except BadSample as error:
        raise UserError(f"Cannot read {member.name}: {error}. Mend it, or check --column.") from None
