"""The time and the memory in which a rank chooses its real images among 100 million, beside a whole sort."""

import argparse
import multiprocessing
import resource
import time

import torch

from scoresteer.diffusion.randomness import Randomness
from scoresteer.evaluation.data import choose


def by_sorting(count, n):
    return Randomness.of(0, torch.arange(count)).keys.argsort()[:n]


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(function, count, n):
    torch.set_num_threads(1)
    before = peak_mb()
    start = time.perf_counter()
    function(count, n)
    print(f"| {function.__name__} | {n:,} | {time.perf_counter() - start:.2f} | {peak_mb() - before:,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000_000)
    count = parser.parse_args().count
    print("| how | chosen | seconds | added memory, MB |\n|---|---|---|---|", flush=True)
    for function, n in [(choose, 10_000), (choose, min(count, 2_000_000)), (by_sorting, 10_000)]:
        process = multiprocessing.get_context("fork").Process(target=measure, args=(function, count, n))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
