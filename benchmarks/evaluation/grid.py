"""A 7-scale grid on the demo's model, beside diffusers' DPM-Solver++ and torchmetrics, at equal quality.

Both sides call the same network from the same noise, in the hardware's fastest precision, and skip the null
branch at scale 1. Quality is the distance to the exact solution of the sampling ODE: the peer gets its best
order and time shift, and the most steps at which it is still no more accurate than ours. It is run under two
judges: the small classifier, where sampling takes nearly all the time, and Inception, where features do.
On a CPU Inception sees so few samples that our final step is negligible, so the peer is spared its own.
"""

import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
from diffusers import DPMSolverMultistepScheduler
from torchmetrics.image import FrechetInceptionDistance, InceptionScore

import scoresteer as ss
from benchmarks.common import report, speedups
from benchmarks.evaluation.common import DEVICE, SCALES, demo, inception_weights, torchmetrics_pair
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import fitting_batch, prior
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.grid import Grid
from scoresteer.pixels import to_pixels
from scoresteer.settings.evaluation import Evaluation

STEPS, FAST = 10, DEVICE.type == "cuda"
opened, data = demo()
model, classes = opened.model, len(data.info.classes)


@torch.no_grad()
def by_diffusers(scale, index, steps, order, shift):
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    scheduler = DPMSolverMultistepScheduler(solver_order=order, **options)
    scheduler.set_timesteps(steps)
    index = index.to(DEVICE)
    x, labels = prior(model, torch.tensor(1.0), Randomness.of(0, index)), index % classes
    both = torch.cat([labels, torch.full_like(labels, -1)])
    for step, t in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        with torch.autocast(DEVICE.type, model.autocast, enabled=model.autocast is not None):
            velocity = model.output(x, t, labels) if scale == 1 else model.output(torch.cat([x, x]), t, both)
        if scale != 1:
            conditional, null = velocity.float().chunk(2)
            velocity = null + scale * (conditional - null)
        x = scheduler.step(velocity.float(), step, x).prev_sample
    return x


def equal_quality():
    """The peer's (steps, order, shift), and both sides' root-mean-square errors."""
    index, scales = torch.arange(10), SCALES[::3]

    def by_us(scale, index, steps):
        return ss.sample(ss.steering.CFG(model, scale), index, index % classes, steps)

    def error(draw, *options):
        return (torch.cat([draw(scale, index, *options) for scale in scales]) - exact).square().mean() ** 0.5

    @cache
    def best(steps):
        return min((error(by_diffusers, steps, *o), steps, *o) for o in product((2, 3), (0.5, 1, 2, 3)))

    exact = torch.cat([by_us(scale, index, 100) for scale in scales])
    ours, steps = error(by_us, STEPS), 2 * STEPS - 1
    while best(steps)[0] >= ours:
        steps += 1
    while best(steps)[0] < ours:
        steps -= 1
    return best(steps)[1:], {"our error": f"{ours:.4f}", "the peer's": f"{best(steps)[0]:.4f}"}


class Head(torch.nn.Module):
    """The classifier's features or logits, as torchmetrics takes a network."""

    def __init__(self, features, output):
        super().__init__()
        self.features, self.output, self.num_features = features, output, 128

    def forward(self, images):
        return self.features(images[:, :1])[self.output]


def compare(name, n, count, solver, details, **judge):
    settings = Evaluation(n=n, steps=STEPS, scales=SCALES, features=name, reference_size=count, **judge)
    grid, found = Grid(data, settings, DEVICE), {}
    if name == "inception":
        fid, score = torchmetrics_pair(settings.weights)
    else:
        fid = FrechetInceptionDistance(Head(grid.features, 0), reset_real_features=False).to(DEVICE)
        score = InceptionScore(Head(grid.features, 1)).to(DEVICE)
    for rows in choose(data.info.count, count).split(250):
        fid.update(data.images(rows)[0].expand(-1, 3, -1, -1).to(DEVICE), real=True)

    def ours(grid=grid):
        with tempfile.TemporaryDirectory() as folder:
            found["our best"] = f"{grid(opened.sweep(grid.settings), Path(folder)).best.distance:.2f}"

    def peer():
        figures = []
        for scale in SCALES:
            fid.reset(), score.reset()
            for index in torch.arange(n).split(fitting_batch(model)):
                images = to_pixels(by_diffusers(scale, index, *solver)).expand(-1, 3, -1, -1)
                fid.update(images, real=False), score.update(images)
            if name == "classifier" or FAST:
                figures.append((fid.compute().item(), score.compute()))
                found["the peer's best"] = f"{min(figure[0] for figure in figures):.2f}"

    ours(Grid(data, settings.model_copy(update={"n": 2, "scales": (1,)}), DEVICE))  # caches the reference
    ratios = speedups(ours, peer)
    report(f"7 scales of {n} samples, {name} features", ratios, solver=solver, **details, **found)


run = partial(compare, **dict(zip(("solver", "details"), equal_quality(), strict=True)))
run("classifier", 5000 if FAST else 150, data.info.count)
weights = inception_weights(data.images(torch.arange(8))[0])
run("inception", 2000 if FAST else 6, 2000 if FAST else 6, weights=weights)
