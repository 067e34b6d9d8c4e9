"""The metrics of any set of images against another, or against published statistics."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.datamodules.image_set import ImageSet, Size
from scoresteer.datamodules.samples.labels import class_indices
from scoresteer.datamodules.samples.npz import Archive
from scoresteer.errors import UserError
from scoresteer.evaluation.features import Features, load_features
from scoresteer.evaluation.progress import assemble, carry_on, in_step
from scoresteer.evaluation.reference import CHUNK, Reference, reference
from scoresteer.jobs.sample_files import BATCH
from scoresteer.networks.weights import digest
from scoresteer.records.figures import Basis, Scored
from scoresteer.records.run import Run
from scoresteer.settings.data import Data
from scoresteer.settings.evaluation import Judging

log = logging.getLogger(__name__)
Statistics = dict[str, Tensor]  # mu (D,) and sigma (D, D)


def score_images(
    images: Path, against: Path, changes: dict[str, Any], side: int | None, device: torch.device
) -> Scored:
    """Every rank must call it. The reference is read at the images' size, as in `evaluate`."""
    settings, shards = _settings(against, changes)
    samples = _open(images, (side, side) if side else None)
    n, size, published = samples.info.count, samples.info.image_shape[1:], _published(against)
    data = None
    if not published or Archive(against).find("image"):
        data = _open(against, size, shards)
    count = min(settings.reference_size or data.info.count, data.info.count) if data else 0
    for path in [images] * (n < 2) + [against] * (count == 1):
        raise UserError(f"{path} has one image, and the metrics need at least two.")
    if published and settings.features == "classifier":
        raise UserError(f"The statistics in {against} cannot be of classifier features. Give --features.")
    features = load_features(settings.features, settings.weights, data, device)
    channels = data.info.image_shape[0] if data and features.knows_classes else 3

    def chunks() -> Iterator[dict[str, Tensor]]:
        for index in in_step(n, CHUNK, carry_on, "Scoring"):
            pixels, labels = samples.images(index)
            values, logits = features.extract(_with_channels(pixels, channels))
            yield {"features": values, "logits": logits, "labels": labels}

    if published:
        _check_width(published, features, samples, against)
    real = reference(data, features, count, carry_on) if data else None
    found = assemble(n, chunks())

    def measure() -> Scored:
        labels = _labels(images, samples, found["labels"], data.info.classes if data else [])
        judge = _with_statistics(real, published, device) if published else real
        assert judge is not None
        basis = Basis(
            features=features.name,
            features_digest=features.digest,
            reference="+".join(
                filter(None, [data and data.info.fingerprint, digest(published) if published else None])
            ),
            reference_count=count,
            n=n,
        )
        given = (
            found["features"],
            found["logits"],
            labels,
            features.knows_classes,
            _strata(labels, data and data.labels),
        )
        about: dict[str, Any] = {
            "images": str(images),
            "shape": (channels, *size),
            "published": bool(published),
        }
        return Scored(**dict(judge.measure(*given).scores()) | about, protocol=basis)

    return ranks.first(measure)


def _settings(against: Path, changes: dict[str, Any]) -> tuple[Judging, Data | None]:
    """A run as the reference stands for its data and its features."""
    if not Run(against).identity.exists():
        return Judging(**changes), None
    config = Run(against).describe()["config"]
    if not config["data"] or config["data"]["path"].endswith((".npz", ".npy")):
        raise UserError(f"{against} was not trained on images. Give real images as the reference.")
    own = {key: config["evaluation"][key] for key in Judging.model_fields}
    return Judging(**own).changed(changes), Data(**config["data"])


def _open(path: Path, size: Size | None, shards: Data | None = None) -> Any:
    """Shards are opened as training opens them, so that the reference and its cache are `evaluate`'s."""
    if (path / "samples.json").exists():  # what `sample` wrote, where the sheet is no sample
        path = path / BATCH if (path / BATCH).exists() else path / "images"
    if shards is None and not any(path.glob("*.tar")):
        if Run(path).identity.exists():
            raise UserError(f"{path} is a run, not images. Use `evaluate`, or score what `sample` writes.")
        return ranks.leading(lambda: ImageSet(path, size))
    from scoresteer.models.data import open_data  # it imports Lightning, which files and arrays do without

    settings = shards or Data(path=str(path))
    plain: dict[str, Any] = {"conditions": [], "autoencoder": None, "validation": None}
    plain |= {"size": size or settings.size, "channels": 3 if settings.autoencoder else settings.channels}
    return open_data(settings.model_copy(update=plain))


def _with_channels(pixels: Tensor, channels: int) -> Tensor:
    """Grey becomes colour by repeating, and colour grey by the luma weights, as in `pack`."""
    if pixels.shape[1] == 3 and channels == 1:
        luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
        return (pixels * luma).sum(1, keepdim=True).round().byte()
    return pixels.expand(-1, channels, -1, -1)


def _labels(path: Path, samples: Any, labels: Tensor, classes: list[str]) -> Tensor:
    """The samples' labels among the reference's classes: by name, or else by index. -1 is none."""
    names, folder = samples.info.classes, path.parent if path.name == "images" else path
    if (summary := folder / "samples.json").exists() and not names:
        written = json.loads(summary.read_bytes())
        if written.get("labels") and written["n"] == len(labels):
            names, turns = (part.tolist() for part in np.unique(written["labels"], return_inverse=True))
            labels = torch.from_numpy(np.resize(turns, len(labels)))
    used = [names[label] for label in labels.unique().tolist() if label >= 0]
    try:
        known = class_indices(used, classes, path) if classes else {}
    except UserError as error:
        log.warning("There will be no label agreement. %s", error)
        known = {}
    return torch.tensor([*(known.get(name, -1) for name in names), -1])[labels]


def _strata(labels: Tensor, real: Tensor | None) -> Tensor:
    """Return the labels if their counts were fixed in advance. Labels drawn at random add to the errors.

    Equal counts show that they were, and so do counts in the shares of the `real` labels.
    """
    classes, counts = labels.unique(return_counts=True)
    if counts.max() - counts.min() <= 1:
        return labels
    if real is not None:
        shares = (real + 1).bincount(minlength=int(classes.max()) + 2)[classes + 1] / len(real)
        if (counts - len(labels) * shares).abs().max() < 2:
            return labels
    return torch.zeros_like(labels)


def _published(path: Path) -> Statistics:
    """The `mu` and `sigma` of an .npz, or nothing if it is something else."""
    if path.suffix.lower() != ".npz" or not {"mu", "sigma"} & (archive := Archive(path)).members.keys():
        return {}
    mu, sigma = (archive.array(name) if name in archive.members else np.empty(0) for name in ("mu", "sigma"))
    sound = mu.dtype.kind == sigma.dtype.kind == "f" and mu.size and sigma.shape == (mu.size, mu.size)
    if not (sound and np.isfinite(mu).all() and np.isfinite(sigma).all()):
        raise UserError(
            f"{path} has mu of shape {mu.shape} and sigma of shape {sigma.shape}. "
            "Statistics are finite floats, of shapes (D,) and (D, D)."
        )
    return {"mu": torch.tensor(mu.ravel().astype(float)), "sigma": torch.tensor(sigma.astype(float))}


def _check_width(published: Statistics, features: Features, samples: Any, path: Path) -> None:
    width = features.extract(_with_channels(samples.images(torch.arange(1))[0], 3))[0].shape[1]
    if width != len(published["mu"]):
        raise UserError(
            f"The statistics in {path} are of {len(published['mu'])} features, and {features.name} gives "
            f"{width}. Give the --features and --weights that they were made with."
        )


def _with_statistics(real: Reference | None, published: Statistics, device: torch.device) -> Reference:
    """ADM's reference batches hold the statistics of all the data, and some images for the other metrics."""
    exact = Reference.of(published["mu"].to(device), published["sigma"].to(device))
    return replace(real, mean=exact.mean, root=exact.root) if real else exact
