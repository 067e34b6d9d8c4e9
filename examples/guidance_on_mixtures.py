"""What a large guidance scale does to a Gaussian mixture, after Wu et al. (2024).

    python examples/guidance_on_mixtures.py FOLDER

The denoiser is exact, so everything seen here comes from guidance and the sampler.
"""

import sys
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import scoresteer as ss
from scoresteer.diffusion import VP

N = 2000
TRIANGLE = ss.GaussianMixture(
    [1, 1, 1], [[0, 1.4], [-1.2, -0.7], [1.2, -0.7]], torch.eye(2).expand(3, 2, 2) / 2
)
LINE = ss.GaussianMixture([1, 1, 1], [[-3, -3], [0, 0], [3, 3]], torch.eye(2).expand(3, 2, 2), VP())


def agreement_and_diversity(scale: float) -> tuple[torch.Tensor, float, float]:
    """Return samples of every class, the mean p(label | x), and the within-class Gaussian entropy."""
    label = torch.arange(3).repeat_interleave(N)
    x = ss.sample(ss.steering.CFG(TRIANGLE, scale), 3 * N, label, steps=64)
    agreement = TRIANGLE.log_joint(x, torch.tensor(0.0)).softmax(1).gather(1, label[:, None]).mean()
    entropy = sum(torch.logdet(2 * torch.pi * torch.e * part.T.cov()) / 2 for part in x.chunk(3)) / 3
    return x, agreement.item(), float(entropy)


def middle(scale: float, step: float) -> torch.Tensor:
    """Return DDIM samples of the middle component, by equal steps in time from T = 10."""
    times = torch.linspace(10, 0, round(10 / step) + 1)
    return ss.sample(ss.steering.CFG(LINE, scale), N, 1, times, sampler="ddim")


def scatter(
    axes: Axes, toy: ss.GaussianMixture, parts: tuple[torch.Tensor, ...], title: str, reach: float
) -> None:
    axes.scatter(*toy.draw(N)[0].T, s=2, color="0.85")
    for part in parts:
        axes.scatter(*part.T, s=2, alpha=0.5)
    axes.set(title=title, xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")


def diversity_figure() -> Figure:
    figure = Figure(figsize=(13, 3.9), layout="constrained")
    for axes, scale in zip(figure.subplots(1, 4, sharey=True), (1, 2, 5, 15), strict=True):
        x, agreement, entropy = agreement_and_diversity(scale)
        title = f"scale {scale}\nagreement {agreement:.0%}, entropy {entropy:.2f}"
        scatter(axes, TRIANGLE, x.chunk(3), title, reach=6)
    figure.suptitle("As the scale grows, labels agree better and each class loses diversity (data in grey)")
    return figure


def splitting_figure() -> Figure:
    figure = Figure(figsize=(13, 7.4), layout="constrained")
    for row, step in zip(figure.subplots(2, 4), (0.1, 0.01), strict=True):
        for axes, scale, reach in zip(row, (1, 10, 80, 120), (7, 7, 35, 35), strict=True):
            scatter(axes, LINE, (middle(scale, step),), f"scale {scale}, step {step}", reach)
    figure.suptitle("A large scale splits the middle component, but only at coarse steps (data in grey)")
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    folder.mkdir(parents=True, exist_ok=True)
    diversity_figure().savefig(folder / "guidance-diversity.png", dpi=80)
    splitting_figure().savefig(folder / "guidance-splitting.png", dpi=80)
    print(f"Wrote guidance-diversity.png and guidance-splitting.png to {folder}")
