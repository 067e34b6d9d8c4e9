"""Items from existing shards, ours or other people's: to resize them, or to add latents and embeddings."""

from pathlib import Path
from typing import Any

from scoresteer.datamodules.samples.parsing import parse
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.indexing import open_dataset
from scoresteer.datamodules.shards.manifest import PICTURES, roles_of
from scoresteer.datamodules.shards.reader import Reader
from scoresteer.datamodules.sources.items import File, Item, Source
from scoresteer.errors import UserError
from scoresteer.settings.data import Data, Fields
from scoresteer.terminal import printable


def shard_source(path: Path, fields: dict[str, str]) -> Source:
    settings = Data(path=str(path), fields=Fields(**fields))
    catalog = open_dataset(settings.path, settings)
    manifest = catalog.manifest
    items = []
    for split, listing in manifest.splits.items():
        reader = Reader(catalog, split, {}, settings.cache_gb)
        index = reader.index
        reader.check_labels(index)
        for number, (shard, label, *spans) in enumerate(index.tolist()):
            tar = listing.shards[shard].name
            name = f"sample {number} in {printable(tar)}"
            parts: dict[str, Any] = {}
            for role, span in zip(roles_of(index), spans, strict=True):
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
