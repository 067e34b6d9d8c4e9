"""Items from existing shards, ours or other people's: to resize them, or to add latents and embeddings."""

from pathlib import Path

from scoresteer.datamodules.samples.names import IMAGE_ROLES
from scoresteer.datamodules.samples.parsing import parse_array, parse_caption
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.indexing import open_dataset
from scoresteer.datamodules.shards.manifest import Manifest, roles_of
from scoresteer.datamodules.shards.reader import Reader
from scoresteer.datamodules.sources.items import File, Item, Source
from scoresteer.errors import UserError
from scoresteer.settings.data import DATA_DEFAULTS, Fields
from scoresteer.terminal import printable


def shard_source(path: Path, fields: dict[str, str]) -> Source:
    """Return the samples of local shards. `fields` maps a part of a sample to its member."""
    catalog = open_dataset(str(path), Fields(**fields), DATA_DEFAULTS.cache_gb)
    manifest = catalog.manifest
    items = []
    for split, listed in manifest.splits.items():
        reader = Reader(catalog, split, {}, DATA_DEFAULTS.cache_gb)
        reader.check_labels(reader.index)
        roles = roles_of(reader.index)
        for number, (shard, label, *spans) in enumerate(reader.index.tolist()):
            tar = listed.shards[shard].name
            name = f"sample {number} in {printable(tar)}"
            members = {
                role: File(name, tar, span)
                for role, span in zip(roles, spans, strict=True)
                if _is_present(role, span)
            }
            items.append(_item(members, label, split, manifest))
    return Source(items, manifest.classes)


def _is_present(role: str, span: tuple[int, ...]) -> bool:
    """Return whether a sample has this member. An empty image counts, so that it is named as unreadable."""
    offset, size = span[:2]
    return offset > 0 if role in IMAGE_ROLES else size > 0


def _item(members: dict[str, File], label: int, split: str, manifest: Manifest) -> Item:
    item = Item(
        name=members["image"].name,
        image=members["image"],
        label=manifest.classes[label] if label >= 0 else None,
        control=members.get("control"),
        prompt_image=members.get("prompt_image"),
        split=split,
    )
    try:
        if "caption" in members:
            item.caption = parse_caption(members["caption"].read(), manifest.json_keys.get("caption"))
        if "vector" in members:
            item.vector = parse_array("vector", members["vector"].read(), manifest.json_keys.get("vector"))
    except BadSample as error:
        raise UserError(f"Cannot read {item.name}: {error}. Mend it, or check --column.") from None
    return item
