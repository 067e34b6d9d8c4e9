"""The peak memory of `scoresteer evaluate` at N and 10 N samples, beside the size of the added features."""

import os
import subprocess
import sys
import tempfile

from benchmarks.common import OUT, report

N, BYTES = 2500, 4 * (128 + 10)  # the classifier's features and logits, in float32
COMMAND = [sys.executable, "-m", "scoresteer"]  # a child's peak starts at its parent's, so no torch here
if not (run := OUT / "demo").exists():
    subprocess.run([*COMMAND, "demo", "--out", run], check=True)


def peak(n, *more):
    with tempfile.TemporaryDirectory() as out:
        options = ["--out", out, "--n", str(n), "--steps", "1", *more]
        command = [*COMMAND, "evaluate", run, *options]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e6


peak(2, "--scales", "1")  # caches the reference
for name, more in {"a grid": ["--scales", "1"], "a search": ["--scales", "0,1", "--search"]}.items():
    small, large = peak(N, *more), peak(10 * N, *more)
    details = {"at_n": f"{small:.0f} MB", "features": f"{9 * N * BYTES / 1e6:.1f} MB"}
    report(f"memory that {name} adds from {N:,} to {10 * N:,} samples", [large - small], " MB", **details)
