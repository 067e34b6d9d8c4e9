"""How much of the training budget is spent, and the learning rate that goes with it."""

import math

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer

from scoresteer.optim.tally import Tally
from scoresteer.settings.training import Optimizer


class Budget:
    """A Trainer's limits in steps, epochs and time. The one that is nearest its end counts."""

    def __init__(self, trainer: Trainer) -> None:
        timers = [c for c in trainer.callbacks if isinstance(c, Timer)]  # type: ignore[attr-defined]
        self.timer = next((timer for timer in timers if timer.time_remaining() is not None), None)
        by_epochs = (trainer.max_epochs or 0) > 0
        steps = trainer.estimated_stepping_batches if by_epochs else trainer.max_steps
        self.steps = steps if steps > 0 else math.inf
        self._time_spent = Tally()

    def spent(self, step: int) -> float:
        """Return the share of the budget that is gone after `step` steps. Every rank calls it once a step."""
        if self.timer is None:
            return step / self.steps
        elapsed = self.timer.time_elapsed()
        remaining = self.timer.time_remaining() or 0.0
        return max(step / self.steps, self._time_spent.update(elapsed / (elapsed + remaining)))


def learning_rate(progress: float, settings: Optimizer) -> float:
    """Return a rate that rises, holds, and falls to zero at progress 1 (Hagele et al., 2024)."""
    rise = progress / settings.warmup if settings.warmup and progress else 1.0
    fall = (1 - progress) / settings.decay if settings.decay else 1.0
    return settings.lr * max(0.0, min(rise, 1.0, fall))
