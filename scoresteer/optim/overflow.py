"""Skipping an update that is not finite, with no wait for the device, and logging it afterwards."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.errors import UserError

log = logging.getLogger(__name__)

RECENT_STEPS = 20  # training stops once more than half of so many steps were skipped
MOST_NAMED = 5  # steps, or samples, in one message


class Diverged(UserError):
    """Training cannot continue from these weights. Every rank raises it at the same step."""


@dataclass(frozen=True)
class Step:
    """One optimiser step, on the host."""

    number: int
    values: np.ndarray  # (N,) the objective's watched figure, in the order of the global batch
    skipped: bool

    def describe(self) -> str:
        places = np.flatnonzero(~np.isfinite(self.values)).tolist()
        if not 0 < len(places) <= MOST_NAMED:
            return f"step {self.number:,}"
        return f"step {self.number:,} (sample {', '.join(map(str, places))} of its batch)"


class Journal:
    """What each step saw. It stays on the device until it is read."""

    def __init__(self) -> None:
        self.values: dict[int, dict[int, Tensor]] = {}  # by step, then by part of the global batch
        self.skips: dict[int, Tensor] = {}
        self.recent: deque[bool] = deque(maxlen=RECENT_STEPS)

    def add_values(self, step: int, part: int, values: Tensor) -> None:
        self.values.setdefault(step, {})[part] = values.detach().float().flatten()

    def add_skip(self, step: int, skip: Tensor) -> None:
        """Note whether an update was skipped. A step may make several."""
        self.skips[step] = skip | self.skips[step] if step in self.skips else skip

    def overflowed(self, step: int) -> Tensor:
        """Return, on the device, whether one of this rank's values in the step is NaN or infinite."""
        return ~torch.cat(list(self.values[step].values())).isfinite().all()

    @property
    def unread(self) -> list[int]:
        return list(self.values)

    def read(self) -> list[Step]:
        """Return the `unread` steps on rank 0, and elsewhere none. Every rank must call it."""
        numbers = self.unread
        skips = ranks.maximum(self._skips_of(numbers)).bool().tolist()
        gathered = ranks.gather(self._take_values())
        self.skips = {}
        self.recent.extend(skips)
        if not gathered:
            return []
        steps = [
            Step(number, _joined([rank[number] for rank in gathered]), skipped)
            for number, skipped in zip(numbers, skips, strict=True)
        ]
        _warn([step for step in steps if step.skipped])
        return steps

    def _skips_of(self, steps: list[int]) -> Tensor:
        """Return 1 for each step that was skipped, and 0 for the others, in one copy from the device."""
        known = torch.stack(list(self.skips.values())).tolist() if self.skips else []
        by_step = dict(zip(self.skips, known, strict=True))
        return torch.tensor([int(by_step.get(step, False)) for step in steps])

    def _take_values(self) -> dict[int, dict[int, np.ndarray]]:
        """Return the values as arrays, which the ranks exchange far sooner, in one copy from the device."""
        held = [values for parts in self.values.values() for values in parts.values()]
        on_host = iter(torch.cat(held).cpu().split([len(values) for values in held]))
        taken = {step: {part: next(on_host).numpy() for part in parts} for step, parts in self.values.items()}
        self.values = {}
        return taken

    def hopeless(self, finished: bool) -> bool:
        """Return whether too many updates are skipped for single samples to be the cause."""
        if finished and self.recent and all(self.recent):
            return True
        return sum(self.recent) > RECENT_STEPS / 2


def _joined(parts_by_rank: Sequence[dict[int, np.ndarray]]) -> np.ndarray:
    parts = {part: values for rank in parts_by_rank for part, values in rank.items()}
    return np.concatenate([parts[part] for part in sorted(parts)])


def _warn(skipped: Sequence[Step]) -> None:
    if not skipped:
        return
    where = ", ".join(step.describe() for step in skipped[:MOST_NAMED])
    more = f" and {len(skipped) - MOST_NAMED} more" if len(skipped) > MOST_NAMED else ""
    log.warning("Skipped the update of %s%s: the loss or its gradient was NaN or infinite.", where, more)


class RunningStatistics:
    """The statistics of the normalisation layers, which a forward pass changes before its loss is known."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
        self.remembered: list[tuple[Tensor, Tensor]] = []

    def remember(self) -> None:
        training = (layer for layer in self.layers if layer.training)
        self.remembered = [(buffer, buffer.clone()) for layer in training for buffer in layer.buffers()]

    def restore_if(self, skip: Tensor) -> None:
        for buffer, before in self.remembered:
            buffer.copy_(torch.where(skip, before, buffer))
