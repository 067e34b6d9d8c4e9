"""The peak memory of `scoresteer evaluate` at N and 10 N samples, beside the size of the added features."""

import os
import subprocess
import tempfile

from benchmarks.common import COMMAND, demo_run, report

N = 2500
BYTES = 4 * (128 + 10)  # of a sample's classifier features and logits, in float32
CASES = {"a grid": ["--scales", "1"], "a search": ["--scales", "0,1", "--search"]}


def peak(n, options):
    """Return the command's peak in MB. A child's starts at its parent's, so this script imports no torch."""
    with tempfile.TemporaryDirectory() as out:
        command = [*COMMAND, "evaluate", demo_run(), "--out", out, "--n", str(n), "--steps", "1", *options]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e6


def main():
    peak(2, CASES["a grid"])  # caches the reference
    for name, options in CASES.items():
        small = peak(N, options)
        large = peak(10 * N, options)
        details = {"at_n": f"{small:.0f} MB", "features": f"{9 * N * BYTES / 1e6:.1f} MB"}
        report(f"memory that {name} adds from {N:,} to {10 * N:,} samples", [large - small], " MB", **details)


if __name__ == "__main__":
    main()
