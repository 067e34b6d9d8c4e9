"""Conditional denoising score matching, with the condition dropout of classifier-free guidance."""

from typing import Any

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, blank, drop
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.losses import denoising_loss, training_times
from scoresteer.diffusion.randomness import Randomness
from scoresteer.lightning_modules.objective import Losses, Objective
from scoresteer.settings.section import Given
from scoresteer.settings.training import Loss


class ConditionalDSM(Objective):
    """min E w(t) |D(alpha_t x_0 + sigma_t z, t, y) - x_0|^2, with y made null with probability p.

    One network then learns both the conditional and the unconditional score (Ho and Salimans, 2022).
    `loss` takes the keys of the config's section, and `options` those of `Objective`.
    """

    def __init__(self, model: Denoiser, loss: Given[Loss] = None, **options: Any) -> None:
        super().__init__(model, **options)
        self.loss = Loss.given(loss)

    def losses(self, model: Denoiser, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        t = training_times(model.schedule, randomness.fork("time").uniform(), self.loss.times)
        noise = randomness.fork("noise").normal(x.shape[1:])
        condition = self.dropout(condition, randomness.fork("dropout").uniform())
        loss = denoising_loss(model, x, noise, t, condition, self.loss.weighting)
        return {"loss": loss}, model.schedule.fraction(t)

    def dropout(self, condition: Condition, draw: Tensor) -> Condition:
        """Null the rows whose uniform `draw` (B,) is below p.

        With several conditions, a further share p of the rest keeps only one, so that each works alone.
        """
        p = self.loss.condition_dropout
        condition = drop(condition, draw < p)
        if not isinstance(condition, dict) or len(condition) < 2 or p == 0:
            return condition
        alone = torch.floor((draw - p) / (p * (1 - p)) * len(condition))
        return {
            name: blank(condition[name], (alone < len(condition)) & (alone != k))
            for k, name in enumerate(sorted(condition))
        }
