"""What training takes from a dataset under its settings: the conditions, the shapes, the members to read."""

import logging
from typing import NamedTuple

from scoresteer.cache import key_of
from scoresteer.datamodules.data_info import DataInfo
from scoresteer.datamodules.shards.catalog import Catalog
from scoresteer.datamodules.shards.manifest import Latents, Manifest, roles_of
from scoresteer.datamodules.shards.reader import Shapes
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.frozen import canonical
from scoresteer.networks.text import TextEncoder
from scoresteer.settings.data import Data

log = logging.getLogger(__name__)


class _Text(NamedTuple):
    encoder: str | None = None
    dim: int = 0
    length: int = 0


def data_info(catalog: Catalog, settings: Data, validation_count: int) -> DataInfo:
    """Return what the dataset gives a model under these settings."""
    manifest = catalog.manifest
    size = settings.size or manifest.size
    if not size:
        raise UserError(f"The images of {catalog.location} differ in size. Set data.size, such as 256.")
    conditions = _conditions(catalog, settings)

    autoencoder = canonical(settings.autoencoder) or None
    if autoencoder is None and manifest.latents:
        autoencoder = manifest.latents.autoencoder
    channels = settings.channels or manifest.channels["image"]
    image_shape = (3 if autoencoder else channels, *size)
    shape = image_shape
    if autoencoder:
        latents = _packed_latents(manifest, autoencoder, size)
        shape = latents.shape if latents else Autoencoder(autoencoder).latent_shape(size)

    text = _text(manifest, settings) if "text" in conditions else _Text()
    return DataInfo(
        count=manifest.splits["train"].count,
        validation_count=validation_count,
        image_shape=image_shape,
        shape=shape,
        classes=list(manifest.classes),
        class_counts=tuple(manifest.class_counts),
        conditions=conditions,
        vector_dim=manifest.vector_dim if "vector" in conditions else 0,
        text_dim=text.dim,
        text_length=text.length,
        control_channels=manifest.channels["control"] if "control" in conditions else 0,
        autoencoder=autoencoder,
        text_encoder=text.encoder,
        fingerprint=key_of(manifest.digest, image_shape) if manifest.digest else "",
    )


def _conditions(catalog: Catalog, settings: Data) -> tuple[str, ...]:
    """Return the conditions that the settings ask for, or else the usual ones, in a fixed order."""
    manifest = catalog.manifest
    roles = roles_of(catalog.index("train"))
    available = {
        "label": bool(manifest.classes),
        "vector": manifest.vector_dim > 0,
        "text": "caption" in roles,
        "control": "control" in roles,
        "prompt_image": "prompt_image" in roles,
        "pixels": True,
    }
    can_embed = bool(settings.text_encoder or manifest.text)
    if settings.conditions is None:
        asked = [name for name in ("label", "vector") if available[name]]
        if can_embed:
            asked.append("text")
        elif available["text"]:
            log.warning("The captions of %s are unused: set data.text_encoder to use them.", catalog.location)
    else:
        asked = list(settings.conditions)
    for name in asked:
        if not available[name]:
            role = "caption" if name == "text" else name
            raise UserError(
                f"{catalog.location} has no {role}s to condition on. Pack them, name their member in "
                f"data.fields.{role}, or leave {name!r} out of data.conditions."
            )
        if name == "text" and not can_embed:
            raise UserError("data.conditions has 'text': set data.text_encoder, such as google-t5/t5-small.")
    return tuple(name for name in available if name in asked)


def _text(manifest: Manifest, settings: Data) -> _Text:
    """Return the packed embeddings' encoder and shape, unless the settings name another encoder."""
    packed = manifest.text
    name = canonical(settings.text_encoder) or None
    if packed and name in (None, packed.encoder):
        return _Text(packed.encoder, packed.dim, packed.length)
    encoder = TextEncoder(str(name), settings.text_length)
    return _Text(name, encoder.dim, encoder.max_length)


def _packed_latents(manifest: Manifest, autoencoder: str | None, size: tuple[int, ...]) -> Latents | None:
    """Return the packed latents if they are this autoencoder's, at this image size."""
    latents = manifest.latents
    if latents and latents.autoencoder == autoencoder and manifest.size == size:
        return latents
    return None


def sample_shapes(catalog: Catalog, info: DataInfo, flip: bool) -> Shapes:
    """Return the member to read for the sample itself: its packed latent if that serves, else its image."""
    latents = _packed_latents(catalog.manifest, info.autoencoder, info.image_shape[1:])
    if latents is None:
        return {"image": info.image_shape}
    if flip and not latents.mirrored:
        raise UserError(
            f"data.flip needs the latents of the mirrored images, and {catalog.location} has none. "
            "Pack it again with --flip, or set data.flip=false."
        )
    views = 2 if latents.mirrored else 1
    return {"latent": (views, 2, *latents.shape)}


def condition_shapes(catalog: Catalog, split: str, info: DataInfo) -> Shapes:
    """Return the members to read for the conditions. Labels need none, since the index has them."""
    shapes: Shapes = {}
    if "vector" in info.conditions:
        shapes["vector"] = (info.vector_dim,)
    if "text" in info.conditions:
        packed = catalog.manifest.text
        if packed and packed.encoder == info.text_encoder and packed.length <= info.text_length:
            shapes["text"] = (info.text_length, info.text_dim)
        else:
            shapes["caption"] = ()
    if "control" in info.conditions:
        shapes["control"] = (info.control_channels, *info.image_shape[1:])
    if "prompt_image" in info.conditions:
        shapes["prompt_image"] = info.image_shape
    if "pixels" in info.conditions:
        shapes["image"] = info.image_shape
    missing = shapes.keys() - set(roles_of(catalog.index(split)))
    if missing:
        raise UserError(
            f"The {split} samples of {catalog.location} have no {min(missing)}. Pack them with it."
        )
    return shapes
