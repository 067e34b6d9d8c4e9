"""Run the benchmarks that have a peer or a target, one after another, and list their figures at the end.

python -m benchmarks [SUBJECT.NAME...]
"""

import json
import subprocess
import sys

import torch

from benchmarks.common import FIGURES, describe

NAMES = [
    "training.time_to_quality",
    "training.step",
    "evaluation.fid",
    "evaluation.grid",
    "evaluation.search",
    "evaluation.memory",
    "adaptation.lora_speed",
    "interfaces.timings",
]


def main(names):
    if not names:
        names = [*NAMES, "training.gpu"] if torch.cuda.is_available() else NAMES
    FIGURES.unlink(missing_ok=True)
    failed = []
    for name in names:
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    print()
    if FIGURES.exists():
        for line in FIGURES.read_text().splitlines():
            print(describe(**json.loads(line)))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
