"""SMC beside azula's twisted sampler, on the same exact mixtures and the same processor time.

    python -m benchmarks.steering.twisted_smc

Each side gets as many particles as fit the budget, and its best step count for each problem, chosen on other
seeds. azula also gets its best schedule and twist. The error is the root mean square, over seeds, of the
largest error in a mode's weight.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial

import torch
from azula.denoise import Denoiser, DiracPosterior
from azula.guidance.tds import TDSSampler
from azula.noise import RectifiedSchedule, VPSchedule

import scoresteer as ss
from tests.steering.problems import HalfSpace, Tilt, problems

BUDGET = 0.25  # seconds
STEPS = (12, 24, 48)
Draw = Callable[[int, int], torch.Tensor]  # (particles, seed) -> samples


class Exact(Denoiser):
    """Our mixture's denoiser, so that both sides pay the same for a call."""

    def __init__(self, mixture, schedule):
        super().__init__()
        self.mixture = mixture
        self.schedule = schedule

    def forward(self, x, t):
        alpha, sigma = self.schedule(t)
        return DiracPosterior(self.mixture(x / (alpha + sigma), sigma / (alpha + sigma)))


def theirs(tilt: Tilt, schedule, steps: int, tempered: bool, n: int, seed: int) -> torch.Tensor:
    def twist(x, level):
        if isinstance(tilt, HalfSpace):
            return torch.special.log_ndtr(-tilt.half_space(x) / (level if tempered else level.tanh()))
        return tilt.quadratic(x) / (1 + level**2 if tempered else 1)

    torch.manual_seed(seed)
    sampler = TDSSampler(Exact(tilt.mixture, schedule), twist, steps=steps, silent=True)
    return sampler(sampler.init((n, *tilt.mixture.shape)))


def ours(tilt: Tilt, proposal: str, steps: int, n: int, seed: int) -> torch.Tensor:
    return ss.steering.smc(tilt.mixture, tilt.reward, n=n, seed=seed, steps=steps, proposal=proposal).samples


def measure(tilt: Tilt, draw: Draw, seeds: range) -> tuple[float, int, float]:
    """Return the error, the particles that fit the budget, and the mean seconds that they took."""

    def timed(n: int, seed: int) -> tuple[torch.Tensor, float]:
        start = time.process_time()
        return draw(n, seed), time.process_time() - start

    n = round(4096 * BUDGET / timed(4096, 0)[1])
    runs = []
    for seed in seeds:  # each run corrects the next one's size
        runs.append(timed(n, seed))
        n = round(n * BUDGET / runs[-1][1])
    samples, seconds = zip(*runs, strict=True)
    error = torch.tensor([tilt.error(x) for x in samples]).square().mean().sqrt().item()
    return error, n, sum(seconds) / len(seconds)


def main() -> None:
    torch.set_num_threads(1)
    print("| problem | azula | our base proposal | our guided proposal | azula / base | azula / guided |")
    print("|---" * 6 + "|")
    for dimensions in (2, 16):
        for name, tilt in problems(dimensions).items():
            choices = itertools.product((VPSchedule(), RectifiedSchedule()), STEPS, (False, True))
            sides = [[partial(theirs, tilt, *choice) for choice in choices]]
            sides += [
                [partial(ours, tilt, proposal, steps) for steps in STEPS] for proposal in ("base", "guided")
            ]
            best = [min(side, key=lambda draw: measure(tilt, draw, range(100, 103))[0]) for side in sides]
            results = [measure(tilt, draw, range(16)) for draw in best]
            cells = [f"{error:.4f} ({n} in {seconds:.2f} s)" for error, n, seconds in results]
            ratios = [f"{results[0][0] / error:.1f}" for error, *_ in results[1:]]
            print(f"| {name}, {dimensions}-D |", " | ".join(cells + ratios), "|", flush=True)


if __name__ == "__main__":
    main()
