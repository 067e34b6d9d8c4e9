"""The presets, unchanged, on a Fashion-MNIST model.

    python -m benchmarks.finetuning.fashion [PRESET:REWARD]...

Each run is the `scoresteer` command on one thread. Its CPU time includes start-up and every evaluation.
"""

import resource
import shutil
import sys
from pathlib import Path

from benchmarks.common import OUT, report, scoresteer
from scoresteer.records.reward_checks import FOLDER, Check

BASE = OUT / "finetune-base"
RECIPE = [
    "model.transformer={width: 96, depth: 3, heads: 3, local: false, skip: false}",
    "data.batch_size=64",
    "loss.times.mean=0",
    "optimizer.lr=0.015",
    "trainer.max_steps=1600",
]
REWARDS = Path(__file__).absolute().with_name("rewards.py")
CASES = ["ddpo:jpeg", "draft:stripes", "adjoint:brightness", "ddpo:white", "draft:brightness"]


def childrens_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def base():
    if not BASE.exists():
        scoresteer("demo", "--out", BASE, *RECIPE, one_thread=True)
    return BASE


def main(cases):
    for case in cases:
        preset, name = case.split(":")
        out = OUT / f"finetune-{preset}-{name}"
        shutil.rmtree(out, ignore_errors=True)
        reward = name if name == "jpeg" else f"{REWARDS}:{name}"
        keys = [f"base={base()}", f"reward={reward}"]
        start = childrens_seconds()
        scoresteer("train", preset, "--out", out, *keys, one_thread=True)
        seconds = childrens_seconds() - start
        before, *_, after = Check.all_in(out / FOLDER)
        details = {"deviation": f"{before.reward_std:.2g}", "before": before.summary(before)}
        details |= {"after": after.summary(before), "CPU seconds": round(seconds)}
        report(f"{preset} on {name}", [after.gain(before)], " deviations", **details)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
