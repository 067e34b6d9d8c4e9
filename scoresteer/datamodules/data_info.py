"""What a dataset gives a model, once the settings are applied to its manifest."""

import logging
from dataclasses import dataclass

from scoresteer.cache import key_of
from scoresteer.datamodules.shards.catalog import Catalog
from scoresteer.datamodules.shards.reader import Shapes
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.frozen import canonical
from scoresteer.networks.text import TextEncoder
from scoresteer.settings.data import Data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataInfo:
    count: int
    validation_count: int
    shape: tuple[int, ...]  # Of what the model sees: pixels, latents or standardised arrays.
    classes: list[str]
    conditions: tuple[str, ...]
    vector_dim: int
    fingerprint: str  # Of the training samples and `image_shape`, wherever they lie.
    image_shape: tuple[int, ...] = ()  # Of pixels: (C, H, W).
    class_counts: tuple[int, ...] = ()  # Of training images.
    text_dim: int = 0
    text_length: int = 0
    control_channels: int = 0
    autoencoder: str | None = None
    text_encoder: str | None = None
    center: tuple[float, ...] = ()  # Of arrays, by which they are standardised.
    spread: tuple[float, ...] = ()


def _conditions(catalog: Catalog, settings: Data) -> tuple[str, ...]:
    manifest, roles = catalog.manifest, catalog.index("train").dtype.names or ()
    has = {
        "label": bool(manifest.classes),
        "vector": manifest.vector_dim > 0,
        "text": "caption" in roles,
        "control": "control" in roles,
        "prompt_image": "prompt_image" in roles,
        "pixels": True,
    }
    embedded = bool(settings.text_encoder or manifest.text)
    if settings.conditions is None and has["text"] and not embedded:
        log.warning("The captions of %s are unused: set data.text_encoder to use them.", catalog.location)
    usual = [name for name in ("label", "vector") if has[name]] + ["text"] * embedded
    asked = usual if settings.conditions is None else settings.conditions
    for name in asked:
        if not has[name]:
            field = "caption" if name == "text" else name
            raise UserError(
                f"{catalog.location} has no {field}s to condition on. Pack them, name their member in "
                f"data.fields.{field}, or leave {name!r} out of data.conditions."
            )
        if name == "text" and not embedded:
            raise UserError("data.conditions has 'text': set data.text_encoder, such as google-t5/t5-small.")
    return tuple(name for name in has if name in asked)


def summarise(catalog: Catalog, settings: Data, validation_count: int) -> DataInfo:
    manifest = catalog.manifest
    if not (size := settings.size or manifest.size):
        raise UserError(f"The images of {catalog.location} differ in size. Set data.size, such as 256.")
    conditions = _conditions(catalog, settings)
    autoencoder = canonical(settings.autoencoder) or (manifest.latents and manifest.latents.autoencoder)
    image_shape = (3 if autoencoder else settings.channels or manifest.channels["image"], *size)
    shape = image_shape
    if manifest.latents and manifest.latents.autoencoder == autoencoder and manifest.size == size:
        shape = manifest.latents.shape
    elif autoencoder:
        shape = Autoencoder(autoencoder).latent_shape(size)
    encoder, dim, length = None, 0, 0
    if "text" in conditions:
        encoder = canonical(settings.text_encoder) or (manifest.text and manifest.text.encoder)
        if manifest.text and manifest.text.encoder == encoder:
            dim, length = manifest.text.dim, manifest.text.length
        elif encoder:
            model = TextEncoder(encoder, settings.text_length)
            dim, length = model.dim, model.max_length
    return DataInfo(
        count=manifest.splits["train"].count,
        validation_count=validation_count,
        image_shape=image_shape,
        shape=shape,
        classes=list(manifest.classes),
        class_counts=tuple(manifest.class_counts),
        conditions=conditions,
        vector_dim=manifest.vector_dim if "vector" in conditions else 0,
        text_dim=dim,
        text_length=length,
        control_channels=manifest.channels["control"] if "control" in conditions else 0,
        autoencoder=autoencoder or None,
        text_encoder=encoder or None,
        fingerprint=key_of(manifest.digest, image_shape),
    )


def condition_shapes(catalog: Catalog, split: str, info: DataInfo) -> Shapes:
    """The members to read for the conditions. Packed embeddings serve if they are the ones wanted."""
    text = catalog.manifest.text
    packed = text and text.encoder == info.text_encoder and text.length <= info.text_length
    members: dict[str, tuple[str, tuple[int, ...]]] = {
        "vector": ("vector", (info.vector_dim,)),
        "text": ("text", (info.text_length, info.text_dim)) if packed else ("caption", ()),
        "control": ("control", (info.control_channels, *info.image_shape[1:])),
        "prompt_image": ("prompt_image", info.image_shape),
        "pixels": ("image", info.image_shape),
    }
    shapes = dict(members[name] for name in info.conditions if name != "label")
    if missing := shapes.keys() - set(catalog.index(split).dtype.names or ()):
        raise UserError(
            f"The {split} samples of {catalog.location} have no {min(missing)}. Pack them with it."
        )
    return shapes


def sample_shapes(catalog: Catalog, info: DataInfo, flip: bool) -> Shapes:
    """The member to read for the sample itself. Packed latents serve if they are the ones wanted."""
    latents = catalog.manifest.latents
    if not (
        latents and latents.autoencoder == info.autoencoder and catalog.manifest.size == info.image_shape[1:]
    ):
        return {"image": info.image_shape}
    if flip and not latents.mirrored:
        raise UserError(
            f"data.flip needs the latents of the mirrored images, and {catalog.location} has none. "
            "Pack it again with --flip, or set data.flip=false."
        )
    return {"latent": (1 + latents.mirrored, 2, *latents.shape)}
