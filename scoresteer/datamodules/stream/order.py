"""The order of samples, as a function of the seed and the position in the stream.

Each epoch cuts the data, from a random origin, into `LANES` contiguous stretches. They are put in random
order, and each is read cyclically from a random phase. Successive positions take one sample from each lane
in turn. So a batch is a stratified draw from the whole dataset, even if that is sorted by class, while
storage sees only sequential readers. With a power-of-two batch size a rank stays on its own lanes.
"""

from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch

from scoresteer.diffusion.randomness import Randomness

LANES = 1024


@lru_cache(maxsize=8)
def _lanes(seed: int, epoch: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each lane's start, length and phase. The longer lanes come first, to fill the last turn."""
    lanes = min(LANES, count)
    random = Randomness.of(seed, torch.arange(lanes)).fork("data.order", epoch)
    place = random.fork("place").keys.numpy()
    phase = random.fork("phase").keys.numpy()
    origin = random.fork("origin").keys.numpy()[0] % count
    length = np.full(lanes, count // lanes)
    length[: count % lanes] += 1
    stored = place.argsort(kind="stable")  # The lanes in the order in which they lie in the data.
    start = np.empty(lanes, np.int64)
    start[stored] = length[stored].cumsum() - length[stored]
    return start + origin, length, phase % length


def samples_at(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the sample at each position. Each epoch of `count` positions holds every sample once."""
    epochs, within = np.divmod(positions, count)
    samples = np.empty_like(positions)
    for epoch in np.unique(epochs).tolist():
        start, length, phase = _lanes(seed, epoch, count)
        here = epochs == epoch
        turn, lane = np.divmod(within[here], len(start))
        samples[here] = (start[lane] + (phase[lane] + turn) % length[lane]) % count
    return samples


def places_of(part: int, size: Fraction | int) -> range:
    """Return the positions in this part of the stream, when the parts hold `size` samples on average."""
    return range(int(part * size), int((part + 1) * size))
