"""What checkpoints cost a model of 100M weights, beside another release.

    git archive 0f50bbf | tar -x -C OTHER
    python -m benchmarks.training.checkpoints OTHER

It gives the time for which a save holds training up, and the peak memory of training, of a resume, and of
`sample` from the run and from its export. Memory is the resident set, with the mapped pages of files.

Training has one thread, which leaves a core to the writer as a GPU does. The time lost to saves is that of
all the steps less as many median ones, so it also counts what the background takes from training.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import typer

from benchmarks.common import OUT, report

JOB = [
    "data={path: 'bundled:fashion-mnist', batch_size: 4}",
    "model.transformer={width: 768, depth: 7, heads: 12, patch: 4}",
    "optimizer={name: adamw, lr: 1e-5}",
    "evaluation.every=0",
    "wandb.mode=disabled",
]
# The command, with a clock on the start of each step.
TIMED = """
import atexit, json, time
from scoresteer import ConditionalDSM
from scoresteer.launch.cli import main

starts = []
step = ConditionalDSM.training_step

def timed(*arguments):
    starts.append(time.perf_counter())
    return step(*arguments)

ConditionalDSM.training_step = timed
atexit.register(lambda: print(json.dumps(starts)))
main()
"""


def run(tree, *arguments):
    """Run a command of the release in that folder, and return its output and its peak memory in GB."""
    program = ["-c", TIMED] if arguments[0] == "train" else ["-m", "scoresteer"]
    command = [sys.executable, "-P", *program, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return output, usage.ru_maxrss * 1024 / 1e9


def measure(name, tree, saves, period):
    folder = OUT / "checkpoints" / name
    shutil.rmtree(folder, ignore_errors=True)
    train = "train", "demo", "--out", folder / "run", *JOB, f"checkpoint={{every: {period}, keep: 1}}"
    steps = (saves + 1) * period  # both releases wait for the last save, so it is not timed
    output, training = run(tree, *train, f"trainer.max_steps={steps}")
    starts = json.loads(output.splitlines()[-1])
    durations = [later - earlier for earlier, later in itertools.pairwise(starts)]
    plain = statistics.median(durations)
    saving = range(period - 1, steps - 1, period)
    blocked = [durations[step] - plain for step in saving]
    lost = sum(durations[2:]) - len(durations[2:]) * plain  # the first two steps warm up
    report(f"{name}: a median step", [plain], " s")
    report(f"{name}: blocked by the first save", blocked[:1], " s")
    report(f"{name}: blocked by a later save", blocked[1:], " s")
    report(f"{name}: lost to {saves} saves", [lost], " s")

    _, resume = run(tree, *train, f"trainer.max_steps={steps + 2}")
    report(f"{name}: a resume's peak over training's", [resume / training], GB=f"{resume:.2f}/{training:.2f}")

    run(tree, "export", folder / "run", "--out", folder / "export")
    peaks = [
        run(tree, "sample", folder / model, "--out", folder / f"{model}-samples", "--n", 4, "--steps", 2)[1]
        for model in ("run", "export")
    ]
    gigabytes = "/".join(f"{peak:.2f}" for peak in peaks)
    report(f"{name}: sample's peak from the run over the export", [peaks[0] / peaks[1]], GB=gigabytes)
    shutil.rmtree(folder)
    return {"blocked by": sum(blocked), "lost to": lost}


def main(other: Path, saves: int = 5, period: int = 15):
    before = measure("the other release", other.absolute(), saves, period)
    now = measure("this one", Path(__file__).parents[2], saves, period)
    for kind, seconds in now.items():
        report(f"time {kind} all saves, as a share of the other's", [seconds / before[kind]], "", target=0.25)


if __name__ == "__main__":
    typer.run(main)
