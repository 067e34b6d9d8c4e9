"""A 7-scale grid on the demo's model, beside diffusers' DPM-Solver++ and torchmetrics, at equal quality.

Both sides call the same network from the same noise, in the hardware's fastest precision, and skip the null
branch at scale 1. Quality is the distance to the exact solution of the sampling ODE: the peer gets its best
order and time shift, and the most steps at which it is still no more accurate than ours. It is run with two
feature extractors: the small classifier, where sampling takes nearly all the time, and Inception.
On a CPU Inception sees so few samples that our final step is negligible, so the peer is spared its own.
"""

import tempfile
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import DPMSolverMultistepScheduler
from torchmetrics.image import FrechetInceptionDistance, InceptionScore

import scoresteer as ss
from benchmarks.common import report, speedups
from benchmarks.evaluation.common import DEVICE, SCALES, demo, inception_weights, torchmetrics_pair
from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import prior
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.grid import Grid
from scoresteer.networks.hardware import keep_freed_memory
from scoresteer.pixels import to_pixels
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep

STEPS = 10
ON_GPU = DEVICE.type == "cuda"


class Solver(NamedTuple):
    """The settings of the peer's DPM-Solver++."""

    steps: int
    order: int
    shift: float


@torch.no_grad()
def by_diffusers(model, scale, index, solver):
    """Return the peer's samples of these indices, from our noise."""
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": solver.shift}
    scheduler = DPMSolverMultistepScheduler(solver_order=solver.order, **options)
    scheduler.set_timesteps(solver.steps)
    index = index.to(DEVICE)
    x = prior(model, torch.tensor(1.0), Randomness.of(0, index))
    labels = index % len(model.classes)
    both = torch.cat([labels, torch.full_like(labels, -1)])
    for step, t in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        with torch.autocast(DEVICE.type, model.autocast, enabled=model.autocast is not None):
            velocity = model.output(x, t, labels) if scale == 1 else model.output(torch.cat([x, x]), t, both)
        if scale != 1:
            conditional, null = velocity.float().chunk(2)
            velocity = null + scale * (conditional - null)
        x = scheduler.step(velocity.float(), step, x).prev_sample
    return x


def equal_quality(model):
    """Return the peer's solver, and both sides' root-mean-square errors."""
    index = torch.arange(10)
    scales = SCALES[::3]

    def ours(steps):
        labels = index % len(model.classes)
        return torch.cat([ss.sample(ss.steering.CFG(model, scale), index, labels, steps) for scale in scales])

    def error(samples):
        return (samples - exact).square().mean().sqrt()

    @cache
    def their_error(solver):
        return error(torch.cat([by_diffusers(model, scale, index, solver) for scale in scales]))

    def best(steps):
        solvers = [Solver(steps, order, shift) for order, shift in product((2, 3), (0.5, 1, 2, 3))]
        return min(solvers, key=their_error)

    exact = ours(100)
    our_error = error(ours(STEPS))
    steps = 2 * STEPS - 1
    while their_error(best(steps)) >= our_error:
        steps += 1
    while their_error(best(steps)) < our_error:
        steps -= 1
    solver = best(steps)
    return solver, {"our error": f"{our_error:.4f}", "the peer's": f"{their_error(solver):.4f}"}


class Head(torch.nn.Module):
    """The classifier's features or logits, as torchmetrics takes a network."""

    def __init__(self, features, output):
        super().__init__()
        self.features = features
        self.output = output
        self.num_features = 128

    def forward(self, images):
        return self.features(images[:, :1])[self.output]


def their_metrics(grid):
    """Return torchmetrics' FID and IS on the grid's features, with the grid's real images taken in."""
    if grid.settings.features == "inception":
        fid, score = torchmetrics_pair(grid.settings.weights)
    else:
        fid = FrechetInceptionDistance(Head(grid.features, 0), reset_real_features=False).to(DEVICE)
        score = InceptionScore(Head(grid.features, 1)).to(DEVICE)
    for rows in choose(grid.data.info.count, grid.settings.reference_size).split(250):
        fid.update(grid.data.images(rows)[0].expand(-1, 3, -1, -1).to(DEVICE), real=True)
    return fid, score


def compare(model, data, settings, solver, errors):
    grid = Grid(data, settings, DEVICE)
    fid, score = their_metrics(grid)
    found = {}

    def ours(grid=grid):
        with tempfile.TemporaryDirectory() as folder:
            result = grid(cfg_sweep(model, grid.settings), Path(folder))
        found["our best"] = f"{result.best.distance:.2f}"

    def peer():
        distances = []
        for scale in SCALES:
            fid.reset()
            score.reset()
            for index in torch.arange(settings.n).split(fitting_batch(model)):
                images = to_pixels(by_diffusers(model, scale, index, solver)).expand(-1, 3, -1, -1)
                fid.update(images, real=False)
                score.update(images)
            if settings.features == "classifier" or ON_GPU:
                distances.append(fid.compute().item())
                score.compute()
                found["the peer's best"] = f"{min(distances):.2f}"

    ours(Grid(data, settings.model_copy(update={"n": 2, "scales": (1,)}), DEVICE))  # caches the reference
    ratios = speedups(ours, peer)
    name = f"7 scales of {settings.n} samples, {settings.features} features"
    report(name, ratios, solver=solver, **errors, **found)


def main():
    keep_freed_memory()  # as the commands do; here it serves the peer too
    model, data = demo()
    solver, errors = equal_quality(model)
    weights = inception_weights(data.images(torch.arange(8))[0])
    few = 2000 if ON_GPU else 6
    for case in (
        {"features": "classifier", "n": 5000 if ON_GPU else 150, "reference_size": data.info.count},
        {"features": "inception", "n": few, "reference_size": few, "weights": weights},
    ):
        compare(model, data, Evaluation(steps=STEPS, scales=SCALES, **case), solver, errors)


if __name__ == "__main__":
    main()
