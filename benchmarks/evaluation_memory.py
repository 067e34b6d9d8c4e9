"""The peak memory of `scoresteer evaluate` at N and 10 N samples, beside the size of the added features."""

import os
import subprocess
import sys
import tempfile

from common import report
from judging import demo

N, BYTES = 3000, 4 * (128 + 10)  # the classifier's features and logits, in float32
opened, _ = demo()


def peak(n):
    with tempfile.TemporaryDirectory() as out:
        options = ["--out", out, "--n", str(n), "--scales", "1", "--steps", "1"]
        command = [sys.executable, "-m", "scoresteer", "evaluate", opened.run.path, *options]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e6


peak(2)  # caches the reference
pairs = [(peak(N), peak(10 * N)) for _ in range(2)]
details = {"at_n": f"{pairs[0][0]:.0f} MB", "features": f"{9 * N * BYTES / 1e6:.1f} MB"}
report(f"memory added from {N:,} to {10 * N:,} samples", [b - a for a, b in pairs], " MB", **details)
