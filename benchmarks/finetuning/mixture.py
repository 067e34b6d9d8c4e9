"""Mode weights after fine-tuning a Gaussian mixture, against those of p(x) exp(r(x) / lambda) / Z."""

import logging
import sys

import pytorch_lightning as pl
import torch
from torch import nn

import scoresteer as ss
from benchmarks.common import report
from benchmarks.finetuning.reward_weighted import RewardWeighted
from scoresteer.diffusion.denoiser import Guided, network_inputs

WEIGHTS = [0.5, 0.3, 0.2]
MEANS = [[-2.0, 0.0], [1.5, 1.5], [1.0, -2.0]]
COVARIANCES = [[[0.2, 0.1], [0.1, 0.3]], [[0.15, -0.05], [-0.05, 0.1]], [[0.25, 0.0], [0.0, 0.1]]]
SEEDS = range(2)


class Corrected(Guided):
    """The exact denoiser, plus a small network that starts at zero."""

    def __init__(self, base):
        super().__init__(base)
        self.network = nn.Sequential(
            nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )
        nn.init.zeros_(self.network[-1].weight)
        nn.init.zeros_(self.network[-1].bias)

    def forward(self, x, t, condition=None):
        scaled, u = network_inputs(self.schedule, x, t)
        return self.base(x, t) + u[:, None] * self.network(torch.cat([scaled, 4 * u[:, None] - 2], 1))


def tilted_weights(mixture, temperature):
    """Return, for r(x) = x[0], w_k exp(mu_k / lambda + Sigma_k / (2 lambda^2)), normalised."""
    mean = mixture.means[:, 0]
    variance = mixture.covariances[:, 0, 0]
    return (mixture.weights.log() + mean / temperature + variance / (2 * temperature**2)).softmax(0)


def reached(method, mixture, temperature, seed):
    """Return the mode weights of 20,000 samples from the default sampler, which training did not use."""
    torch.manual_seed(seed)
    module = method(
        Corrected(mixture),
        lambda x: x[:, 0],
        finetuning={"temperature": temperature, "steps": 24, "visits": 4},
        optimizer={"name": "adamw", "lr": 1e-2, "clip": 0, "betas": (0.9, 0.999)},
        seed=seed,
    )
    pl.Trainer(max_steps=120, barebones=True, accelerator="cpu").fit(module, ss.Prompts(batch_size=2048))
    x = ss.sample(module.averaged(), 20_000, steps=24, seed=seed)
    return mixture.log_joint(x, torch.tensor(0.0)).softmax(1).mean(0)


def main(temperatures):
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    mixture = ss.GaussianMixture(WEIGHTS, MEANS, COVARIANCES)
    for temperature in temperatures:
        exact = tilted_weights(mixture, temperature)
        for method in (ss.AdjointMatching, RewardWeighted):
            found = torch.stack([reached(method, mixture, temperature, seed) for seed in SEEDS])
            details = {
                "exact": exact.numpy().round(3).tolist(),
                "first": found[0].double().numpy().round(3).tolist(),
            }
            errors = (found - exact).abs().amax(1).tolist()
            report(f"{method.__name__} at lambda {temperature:g}, largest error", errors, "", **details)


if __name__ == "__main__":
    main([float(word) for word in sys.argv[1:]] or [4.0, 2.0, 1.0])
