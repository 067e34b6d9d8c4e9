"""An auxiliary loss on a hidden state, with its own projector at its own learning rate.

scoresteer train demo --out runs/thumbnail task=examples/auxiliary_loss.py:Thumbnail objective.weight=0.5
"""

import torch.nn.functional as F
from torch import nn

import scoresteer as ss

SIDE = 4  # of the thumbnail


class Thumbnail(ss.ConditionalDSM):
    """Denoising, plus `weight` times the error of a thumbnail of the clean image read from one block."""

    progress_figures = ("denoising", "thumbnail")

    def __init__(self, model, weight=0.5, block=0, **options):
        super().__init__(model, **options)
        self.weight = weight
        self.hidden = ss.HiddenState(model, block)
        self.projector = nn.Linear(self.hidden.width, model.shape[0] * SIDE**2)
        self.lr_multipliers = {"projector": 0.3}

    def losses(self, model, x, condition, randomness):
        with self.hidden.record(model) as hidden:
            denoising = self.denoise(model, x, condition, randomness)
        guess = self.projector(hidden.tokens.mean(1))
        target = F.adaptive_avg_pool2d(x, SIDE).flatten(1)
        error = (guess - target).square().mean(1)
        figures = {
            "loss": denoising.loss + self.weight * error,
            "denoising": denoising.loss,
            "thumbnail": error,
        }
        return ss.Losses(figures, denoising.noise_fraction)
