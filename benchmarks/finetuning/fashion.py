"""The presets, unchanged, on a Fashion-MNIST model.

    python -m benchmarks.finetuning.fashion [PRESET:REWARD]...

Each run is the `scoresteer` command on one thread. Its CPU time includes start-up and every evaluation.
"""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.common import OUT, report
from scoresteer.records.reward_checks import FOLDER, Check

BASE = OUT / "finetune-base"
RECIPE = [
    "model.transformer={width: 96, depth: 3, heads: 3, local: false, skip: false}",
    *("data.batch_size=64", "loss.times.mean=0", "optimizer.lr=0.015", "trainer.max_steps=1600"),
]
REWARDS = Path(__file__).absolute().with_name("rewards.py")
CASES = ["ddpo:jpeg", "draft:stripes", "adjoint:brightness", "ddpo:white", "draft:brightness"]


def scoresteer(*arguments):
    """Run the installed command, and return its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [Path(sys.executable).with_name("scoresteer"), *arguments]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"})
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def base():
    if not BASE.exists():
        scoresteer("demo", "--out", BASE, *RECIPE)
    return BASE


def main(cases):
    for case in cases:
        preset, name = case.split(":")
        shutil.rmtree(out := OUT / f"finetune-{preset}-{name}", ignore_errors=True)
        reward = name if name == "jpeg" else f"{REWARDS}:{name}"
        seconds = scoresteer("train", preset, "--out", out, f"base={base()}", f"reward={reward}")
        before, *_, after = Check.all_in(out / FOLDER)
        details = {"deviation": f"{before.reward_std:.2g}", "before": before.summary(before)}
        details |= {"after": after.summary(before), "CPU seconds": round(seconds)}
        report(f"{preset} on {name}", [after.gain(before)], " deviations", **details)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
