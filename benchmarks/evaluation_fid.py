"""FID and IS of N images against N real ones, beside torchmetrics' two metrics, at equal values.

Nothing is cached on either side. Our time also covers KID, precision, recall, label agreement and all errors.
The final matrix step takes the same time at any N, so the ratio without it is the one for large N.
"""

import os
import tempfile
import time

import numpy as np
import torch
from common import report
from judging import DEVICE, demo, inception_weights, torchmetrics_pair

from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import load_features
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import reference

N, BATCH = (2000, 250) if DEVICE.type == "cuda" else (30, 10)
_, data = demo()
real = data.images(choose(data.info.count, N))[0].expand(-1, 3, -1, -1)
fake = data.images(torch.arange(N))[0].flip(2).expand(-1, 3, -1, -1)
weights = inception_weights(torch.cat([real[:4], fake[:4]]))
features, (fid, score) = load_features("inception", weights, None, DEVICE), torchmetrics_pair(weights)
features.extract(fake[:8])
fid.inception(fake[:2].to(DEVICE))
fid.reset_real_features = True


def ours():
    with tempfile.TemporaryDirectory() as os.environ["SCORESTEER_CACHE"]:
        start = time.perf_counter()
        values, logits = (part.cpu() for part in features.extract(fake))
        passes = time.perf_counter() - start
        scores = reference(data, features, N, carry_on).scores(values, logits, torch.full((N,), -1), False)
        return time.perf_counter() - start, passes, passes, (scores.distance, scores.score)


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
    passes = time.perf_counter() - start
    torch.manual_seed(0)
    values = fid.compute().item(), score.compute()[0].item()
    return time.perf_counter() - start, passes / 2, generated, values


turns = [(ours(), peer()) for _ in range(3)]
np.testing.assert_allclose(turns[0][0][3], turns[0][1][3], rtol=1e-3 if DEVICE.type == "cuda" else 1e-4)
values = {"ours": turns[0][0][3], "torchmetrics": turns[0][1][3]}
report(f"FID + IS of {N} images", [b[0] / a[0] for a, b in turns], **values)
report("the same, feature passes only", [b[1] / a[1] for a, b in turns])
report("the same, feature passes with the reference cached on both sides", [b[2] / a[2] for a, b in turns])
