"""Reward-weighted score matching: the exact-target method that adjoint matching is measured against."""

import torch

from scoresteer.diffusion.losses import denoising_loss, training_times
from scoresteer.lightning_modules.finetuning import Finetuning
from scoresteer.settings.training import Times
from scoresteer.steering.paths import roll_out


class RewardWeighted(Finetuning):
    """min E_base[exp(r / lambda) |D(x_t) - x_0|^2], with the weights normalised over the batch."""

    def losses(self, model, x, condition, randomness):
        with torch.no_grad(), self.base(model) as base:
            clean = roll_out(self.guided(base), condition, self.finetuning.steps, randomness).samples
            weights = len(clean) * (self.rewards(clean, condition) / self.finetuning.temperature).softmax(0)
        loss = 0
        for k in range(self.finetuning.visits):
            t = training_times(model.schedule, randomness.fork("time", k).uniform(), Times(mean=0.5))
            noise = randomness.fork("noise", k).normal(clean.shape[1:])
            loss = loss + denoising_loss(model, clean, noise, t, condition, "velocity")
        return {"loss": weights * loss}, None
