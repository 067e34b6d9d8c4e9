"""A small image classifier that trains in seconds, for features that need no download."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.evaluation.cache import read_tensors, write_tensors
from scoresteer.evaluation.data import Images, choose
from scoresteer.files import cache_dir
from scoresteer.optim.seeding import seeded
from scoresteer.pixels import from_pixels
from scoresteer.watchdog import beat, locked

log = logging.getLogger(__name__)

RECIPE = 1  # part of the cache key: raise it with any change to this file's results
SIDE = 32
MOST_IMAGES = 20_000
EPOCHS = 5
FEWEST_STEPS = 40
BATCH = 64


def _shrink(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, SIDE) if max(x.shape[2:]) > SIDE else x


class SmallClassifier(nn.Module):
    """Images in [-1, 1] -> features (B, 128) and logits (B, classes)."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in [(channels, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 2)]:
            layers += [
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ]
        self.body = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()
        )
        self.head = nn.Linear(128, classes)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(_shrink(x).contiguous(memory_format=torch.channels_last))
        return features, self.head(features)


def trained_weights(data: Images, device: torch.device) -> dict[str, Tensor]:
    """Return the weights for this data. They are trained once, and then cached by its content."""
    path = cache_dir("classifiers") / f"{data.info.fingerprint}-{RECIPE}.safetensors"
    with locked(path.with_suffix(".lock")):  # jobs that start together must share one classifier
        state = read_tensors(path)
        if state is None:
            log.info("Training the feature classifier on the real data; this happens once.")
            with _one_thread(), seeded(0), torch.inference_mode(False), torch.enable_grad():
                state = dict(_train(data, device).cpu().state_dict())
            write_tensors(path, state)
    return state


@contextmanager
def _one_thread() -> Iterator[None]:
    """Training amplifies rounding, so the features would otherwise depend on the cores that a rank has."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _train(data: Images, device: torch.device) -> SmallClassifier:
    chosen = choose(data.info.count, min(data.info.count, MOST_IMAGES)).sort().values
    batches = map(data.images, chosen.split(256))
    shrunk = [(_shrink(from_pixels(images)), labels) for images, labels in batches]
    x = torch.cat([images for images, _ in shrunk]).to(device)
    y = torch.cat([labels for _, labels in shrunk]).to(device)
    network = SmallClassifier(x.shape[1], len(data.info.classes)).to(device)
    epochs = max(EPOCHS, FEWEST_STEPS * BATCH // len(x) + 1)
    order = torch.cat([torch.randperm(len(x)) for _ in range(epochs)])
    steps = order[: len(order) // BATCH * BATCH].view(-1, BATCH).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(steps))
    for rows in steps:
        _, logits = network(x[rows])
        F.cross_entropy(logits, y[rows], ignore_index=-1).backward()
        optimizer.step()
        optimizer.zero_grad()
        rate.step()
        beat()
    return network
