"""Runs the benchmarks that have a peer or a target, one after another, and lists their figures at the end.

python benchmarks [NAME...]
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from common import FIGURES, describe

NAMES = [
    *("time_to_quality", "step", "evaluation_fid", "evaluation_grid", "evaluation_search"),
    *("evaluation_memory", "adapt_speed", "interfaces", *["gpu"] * torch.cuda.is_available()),
]

if __name__ == "__main__":
    FIGURES.unlink(missing_ok=True)
    scripts = [Path(__file__).with_name(f"{name}.py") for name in sys.argv[1:] or NAMES]
    failed = [script.stem for script in scripts if subprocess.run([sys.executable, script]).returncode]
    lines = FIGURES.read_text().splitlines() if FIGURES.exists() else []
    print("", *(describe(**json.loads(line)) for line in lines), sep="\n")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
