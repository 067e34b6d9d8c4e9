"""Each method at its defaults against closed-form tilts: the worst error over three tilts and several seeds.

python -m benchmarks.steering.exact
"""

from functools import partial

from scoresteer import steering
from tests.steering.problems import Tilt, problems

SEEDS = 3
METHODS = {
    "rejection": lambda tilt, **options: steering.rejection(
        tilt.mixture, tilt.reward, bound=tilt.bound, **options
    ),
    "SMC, base proposal": lambda tilt, **options: steering.smc(tilt.mixture, tilt.reward, **options),
    "SMC, guided proposal": lambda tilt, **options: steering.smc(
        tilt.mixture, tilt.reward, proposal="guided", **options
    ),
    "Doob, exact h": lambda tilt, **options: steering.doob(tilt.mixture, tilt.log_h, **options),
}


def worst(method, tilts: dict[str, Tilt], seeds: int = SEEDS) -> str:
    """Return the largest errors in a mode's weight and in log Z."""
    runs = [(tilt, method(tilt, seed=seed)) for tilt in tilts.values() for seed in range(seeds)]
    weight = max(tilt.error(result.samples) for tilt, result in runs)
    return f"{weight:.3f} / {max(abs(result.log_z - tilt.log_z) for tilt, result in runs):.3f}"


def main() -> None:
    flat = problems(2)
    deep = problems(16)
    print("| method | 2-D | 16-D |\n|---|---|---|")
    for name, method in METHODS.items():
        print(f"| {name} | {worst(method, flat)} | {worst(method, deep)} |", flush=True)
    rolled = worst(
        lambda tilt, seed: steering.doob_monte_carlo(tilt.mixture, tilt.reward, seed=seed), flat, 1
    )
    print(f"| Doob, Monte Carlo h (one seed) | {rolled} | |\n")

    budgets = [(256, 64), (4096, 64), (16384, 64), (16384, 16), (16384, 4)]
    print("| n, steps |", " | ".join(f"{n}, {steps}" for n, steps in budgets), "|\n" + "|---" * 6 + "|")
    for name, method in METHODS.items():
        cells = [
            worst(partial(method, n=n, steps=steps), {"event": flat["half-space"]}) for n, steps in budgets
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
