"""FID and IS of N images against N real ones, beside torchmetrics' two metrics, at equal values.

Nothing is cached on either side. At a real N the feature passes take nearly all the time, so they are timed
on a few images. The final steps are timed apart, on 10,000 full-rank features a side; ours also gives KID,
precision, recall, the bias and all errors.
"""

import time
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import report, seconds
from benchmarks.evaluation.common import DEVICE, demo_data, inception_weights, torchmetrics_pair
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.reference import Reference
from scoresteer.networks.hardware import keep_freed_memory

ON_GPU = DEVICE.type == "cuda"
N = 2000 if ON_GPU else 20
BATCH = 250 if ON_GPU else 10
MANY = 10_000


class Passes(NamedTuple):
    """The seconds that one side's feature passes took."""

    generated: float  # of the generated images alone
    both: float  # with the real ones too


def our_passes(features, fake, real):
    start = time.perf_counter()
    for part in features.extract(fake):
        part.cpu()
    generated = time.perf_counter() - start
    features.extract(real)[0].cpu()
    return Passes(generated, time.perf_counter() - start)


def their_passes(fid, score, fake, real):
    fid.reset()
    score.reset()
    # Its IS shuffles before it splits. In this order, its splits are ours.
    shuffle = torch.randperm(N, generator=torch.Generator().manual_seed(0))
    ordered = fake[np.random.RandomState(2020).permutation(N)][shuffle.argsort()]
    start = time.perf_counter()
    for batch in ordered.to(DEVICE).split(BATCH):
        fid.update(batch, real=False)
        score.update(batch)
    fid.fake_features_sum.cpu()
    generated = time.perf_counter() - start
    for batch in real.to(DEVICE).split(BATCH):
        fid.update(batch, real=True)
    fid.real_features_sum.cpu()
    return Passes(generated, time.perf_counter() - start)


def equal_values(features, fid, score, fake, real):
    """Return each side's FID and IS, and raise unless they agree. The peer has seen the images."""
    known = features.extract(real)[0].double()
    values, logits = (part.cpu() for part in features.extract(fake))
    found = Reference.of(known.mean(0), known.T.cov()).scores(values, logits, torch.full((N,), -1), False)
    ours = (found.distance, found.score)
    torch.manual_seed(0)
    theirs = (fid.compute().item(), score.compute()[0].item())
    np.testing.assert_allclose(ours, theirs, rtol=1e-3 if ON_GPU else 1e-4)
    return {"ours": ours, "theirs": theirs}


def final_steps(fid, score):
    """Return the seconds that we and the peer take from the features to the figures."""
    fake, real = torch.rand(2, MANY, 2048, device=DEVICE)
    logits = fake[:, :1008]
    unlabelled = torch.full((MANY,), -1)
    fid.inception = score.inception = torch.nn.Identity()
    fid.reset()
    score.reset()

    def ours():
        reference = Reference.of(real.mean(0).double(), real.double().T.cov(), real)
        reference.scores(fake, logits, unlabelled, False)

    def theirs():
        fid.update(real, real=True)
        fid.update(fake, real=False)
        score.update(logits)
        fid.compute().item()
        score.compute()[0].item()

    return seconds(ours), seconds(theirs)


def main():
    keep_freed_memory()  # as the commands do; here it serves the peer too
    data = demo_data()
    real = data.images(choose(data.info.count, N))[0].expand(-1, 3, -1, -1)
    fake = data.images(torch.arange(N))[0].flip(2).expand(-1, 3, -1, -1)
    weights = inception_weights(torch.cat([real[:4], fake[:4]]))
    features = load_features("inception", weights, None, DEVICE)
    fid, score = torchmetrics_pair(weights)
    fid.reset_real_features = True
    features.extract(fake[:8])  # warm-up
    fid.inception(fake[:2].to(DEVICE))

    turns = [(our_passes(features, fake, real), their_passes(fid, score, fake, real)) for _ in range(3)]
    values = equal_values(features, fid, score, fake, real)
    report("FID + IS, feature passes", [theirs.both / ours.both for ours, theirs in turns], **values)
    cached = [theirs.generated / ours.generated for ours, theirs in turns]
    report("the same, with the reference cached on both sides", cached)

    our_end, their_end = final_steps(fid, score)
    whole = [
        (theirs.both * MANY / N + their_end) / (ours.both * MANY / N + our_end) for ours, theirs in turns
    ]
    details = {"ours": f"{our_end:.1f} s", "theirs": f"{their_end:.1f} s"}
    report(f"passes scaled to {MANY:,} images, plus the final steps", whole, **details)


if __name__ == "__main__":
    main()
