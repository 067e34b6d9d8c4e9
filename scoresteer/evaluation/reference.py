"""The real data as the metrics see it, computed once for each set of images and features."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.evaluation.data import RealData, choose
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.metrics import frechet_distance, inception_score, moments, square_root
from scoresteer.evaluation.progress import Poll, in_step
from scoresteer.files import atomic, cache_dir
from scoresteer.records.result import Scores

CHUNK = 256
KEPT = 2048  # real images whose own label agreement is reported beside the samples'


@dataclass(frozen=True)
class Reference:
    mean: Tensor  # (D,)
    root: Tensor  # (D, D), the square root of the covariance
    probe: Tensor  # (D + 1, K), linear logits over the data's classes; K is 0 without labels
    agreement: Tensor  # of real images with their own labels; NaN without labels

    def class_logits(self, features: Tensor, logits: Tensor, knows_classes: bool) -> Tensor:
        return logits if knows_classes else features.double() @ self.probe[:-1] + self.probe[-1]

    def scores(self, features: Tensor, logits: Tensor, labels: Tensor, knows_classes: bool) -> Scores:
        """Every metric of one set of images. `labels` (n,) are those asked for, with -1 for none."""
        distance, error = frechet_distance(features, self.mean, self.root, labels)
        judged = self.class_logits(features, logits, knows_classes)
        scored = logits if logits.shape[1] else judged
        score, std = inception_score(scored) if scored.shape[1] else (None, None)
        agreement = _agreement(judged, labels)
        return Scores(
            distance=distance, distance_error=error, score=score, score_std=std, agreement=agreement
        )


def _agreement(logits: Tensor, labels: Tensor) -> float | None:
    known = labels >= 0
    return (
        (logits.argmax(1) == labels)[known].double().mean().item()
        if known.any() and logits.shape[1]
        else None
    )


def reference(data: RealData, features: Features, count: int, poll: Poll) -> Reference | None:
    """The statistics of `count` real images, on rank 0. Every rank must call it, and shares the work."""
    path = cache_dir("references") / f"{data.info.fingerprint}-{count}-{features.digest}.safetensors"
    if not ranks.first(path.exists):
        _compute(data, features, count, poll, path)
    return Reference(**safetensors.torch.load_file(path)) if ranks.rank() == 0 else None


def _compute(data: RealData, features: Features, count: int, poll: Poll, path: Path) -> None:
    chosen, classes = choose(data.info.count, count), len(data.info.classes)
    width = features.extract(data.images(chosen[:1])[0])[0].shape[1]
    # Row 0 of `sums` and `sizes` is for unlabelled images.
    sizes, sums = torch.zeros(classes + 1).double(), torch.zeros(classes + 1, width).double()
    products, kept, order = torch.zeros(width, width).double(), [], chosen.sort().values
    for rows in in_step(count, CHUNK, poll, "Reading real images"):
        images, labels = data.images(order[rows])
        values, logits = features.extract(images)
        products += (values.double().T @ values.double()).cpu()
        sums.index_add_(0, labels + 1, values.double().cpu())
        sizes += (labels + 1).bincount(minlength=classes + 1)
        keep = torch.isin(order[rows], chosen[:KEPT])
        kept.append((values.cpu()[keep], logits.cpu()[keep], labels[keep]))
    sizes, sums, products = map(ranks.reduce, (sizes, sums, products))
    parts = [part for rank in ranks.gather(kept) for part in rank]

    def save() -> None:
        mean, covariance = moments(count, sums.sum(0), products)
        found = Reference(mean, square_root(covariance), _discriminant(sizes, sums, products), torch.empty(0))
        values, logits, labels = map(torch.cat, zip(*parts, strict=True))
        agreement = _agreement(found.class_logits(values, logits, features.knows_classes), labels)
        state = vars(found) | {"agreement": torch.tensor(torch.nan if agreement is None else agreement)}
        with atomic(path) as file:
            file.write(safetensors.torch.save({name: value.contiguous() for name, value in state.items()}))

    ranks.first(save)


def _discriminant(sizes: Tensor, sums: Tensor, products: Tensor) -> Tensor:
    """Linear discriminant analysis: logit_k(x) = m_k^T W^-1 (x - m_k / 2), W the within-class covariance.

    It lets any features judge labels, from statistics that are at hand. W is shrunk toward the identity.
    """
    means = sums / sizes.clamp(min=1)[:, None]
    within = (products - means.T @ sums) / sizes.sum()
    ridge = (0.01 + len(within) / sizes.sum()) * within.diagonal().mean() + 1e-12
    weights = torch.linalg.solve(within + ridge * torch.eye(len(within)), means[1:].T)
    return torch.cat([weights, -(means[1:].T * weights).sum(0, keepdim=True) / 2])
