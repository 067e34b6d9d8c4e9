import torch
from torch import nn

import scoresteer as ss


class Decayed(ss.ConditionalDSM):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.offset = nn.Parameter(torch.ones(3))

    def losses(self, model, x, condition, randomness):
        denoising = self.denoise(model, x, condition, randomness)
        return ss.Losses({"loss": denoising.loss + self.offset.square().sum()}, denoising.noise_fraction)


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x, u, condition):
        return super().forward(x)


def red(x):
    return x[:, 0].mean((1, 2))
