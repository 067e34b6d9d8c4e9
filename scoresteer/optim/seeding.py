"""Seeding the layers that draw from torch's own generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's own generators for a while, and then put them back as they were.

    Dropout layers draw from them, so a seed for each step lets a resumed run repeat their draws. The
    host's generator is always seeded, and a GPU's if it is the `device`.
    """
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield
