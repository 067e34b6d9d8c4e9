"""FID and IS of N images against N real ones, beside torchmetrics' two metrics, at equal values.

Nothing is cached on either side. At a real N the feature passes take nearly all the time, so they are timed
on a few images. The final steps are timed apart, on 10,000 full-rank features a side; ours also gives KID,
precision, recall, the bias and all errors.
"""

import time

import numpy as np
import torch

from benchmarks.common import report, seconds
from benchmarks.evaluation.common import DEVICE, demo, inception_weights, torchmetrics_pair
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.reference import Reference

N, BATCH = (2000, 250) if DEVICE.type == "cuda" else (20, 10)
MANY = 10_000
_, data = demo()
real = data.images(choose(data.info.count, N))[0].expand(-1, 3, -1, -1)
fake = data.images(torch.arange(N))[0].flip(2).expand(-1, 3, -1, -1)
weights = inception_weights(torch.cat([real[:4], fake[:4]]))
features, (fid, score) = load_features("inception", weights, None, DEVICE), torchmetrics_pair(weights)
features.extract(fake[:8])
fid.inception(fake[:2].to(DEVICE))
fid.reset_real_features = True


def ours():
    start = time.perf_counter()
    outputs = [part.cpu() for part in features.extract(fake)]
    generated = time.perf_counter() - start
    features.extract(real)[0].cpu()
    return time.perf_counter() - start, generated, outputs


def peer():
    fid.reset(), score.reset()
    # It shuffles before it splits. In this order, its splits are ours.
    shuffle = torch.randperm(N, generator=torch.Generator().manual_seed(0))
    ordered = fake[np.random.RandomState(2020).permutation(N)][shuffle.argsort()]
    start = time.perf_counter()
    for batch in ordered.to(DEVICE).split(BATCH):
        fid.update(batch, real=False), score.update(batch)
    fid.fake_features_sum.cpu()
    generated = time.perf_counter() - start
    for batch in real.to(DEVICE).split(BATCH):
        fid.update(batch, real=True)
    fid.real_features_sum.cpu()
    return time.perf_counter() - start, generated


def final_steps():
    """The seconds that each side takes from the features to the figures."""
    x, y = torch.rand(2, MANY, 2048, device=DEVICE)
    logits, unlabelled = x[:, :1008], torch.full((MANY,), -1)
    fid.inception = score.inception = torch.nn.Identity()
    fid.reset(), score.reset()
    own = seconds(
        lambda: Reference.of(y.mean(0).double(), y.double().T.cov(), y).scores(x, logits, unlabelled, False)
    )
    updates = lambda: (fid.update(y, real=True), fid.update(x, real=False), score.update(logits))  # noqa: E731
    return own, seconds(lambda: (updates(), fid.compute().item(), score.compute()[0].item()))


turns = [(ours(), peer()) for _ in range(3)]
known = features.extract(real)[0].double()
found = Reference.of(known.mean(0), known.T.cov()).scores(*turns[0][0][2], torch.full((N,), -1), False)
torch.manual_seed(0)
values = {"ours": (found.distance, found.score), "theirs": (fid.compute().item(), score.compute()[0].item())}
np.testing.assert_allclose(*values.values(), rtol=1e-3 if DEVICE.type == "cuda" else 1e-4)
report("FID + IS, feature passes", [b[0] / a[0] for a, b in turns], **values)
report("the same, with the reference cached on both sides", [b[1] / a[1] for a, b in turns])
own, theirs = final_steps()
whole = [(b[0] * MANY / N + theirs) / (a[0] * MANY / N + own) for a, b in turns]
report(
    f"passes scaled to {MANY:,} images, plus the final steps",
    whole,
    ours=f"{own:.1f} s",
    theirs=f"{theirs:.1f} s",
)
