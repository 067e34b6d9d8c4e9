"""Times every command, task, steering method and public function, on a small and a large input.

python -m benchmarks.interfaces.timings [WORD...]   only the rows whose names hold one of the words

The large input has 16 times the numbers: four times the samples, of twice the side. Rows give processor
seconds in a process that has its imports. A ratio far above 16 is a fault, and one near 1 a fixed cost.
"""

import contextlib
import importlib
import inspect
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import scoresteer as ss
from benchmarks.common import COMMAND, report, seconds
from scoresteer.launch.cli import app

SIZES = {"small": (16, 4), "large": (32, 16)}  # the side, and the samples of a batch
TASKS = ("classifier", "predictor", "learned-h", "lora", "adapter", "controlnet", "ip-adapter")
TUNING = ("ddpo", "draft", "adjoint")
METHODS = {
    "cfg": "--scale 2",
    "apg": "--scale 2",
    "rule.py:Halved": "--scale 2",
    "autoguidance": "--guide base",
    "classifier": "--guide classifier",
    "universal": "--guide predictor",
    "reward-gradient": "--reward reward.py:red",
    "rejection": "--reward reward.py:red --option bound=1",
    "importance": "--reward jpeg --option particles=4",
    "best-of-n": "--reward reward.py:red --scale 4",
    "smc": "--reward reward.py:red --option particles=4",
    "doob": "--reward reward.py:red --option rollouts=2 --option rollout_steps=2 --option starts=2",
}
RULE = """
import scoresteer as ss

class Halved(ss.steering.CFG):
    def __init__(self, base, scale):
        super().__init__(base, (1 + scale) / 2)
"""
# Other rows read what these write, so they always run.
NEEDED = ("pack", "train", "train classifier", "train predictor")


def red(x):
    return x.flatten(1)[:, :2].mean(1).tanh()


def write_inputs(side, n):
    random = np.random.default_rng(side)
    for k in range(32 * n):
        Path(f"photos/{k % 4}").mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (4, 6, 3), np.uint8))
        coarse.resize((6 * side, 4 * side), Image.Resampling.BICUBIC).save(f"photos/{k % 4}/{k}.jpg")
    np.savez("arrays.npz", samples=random.normal(size=(4096 * n, side**2 // 4)).astype(np.float32))
    Path("reward.py").write_text(inspect.getsource(red))
    Path("rule.py").write_text(RULE)


def short_job(n):
    training = f"data.batch_size={n} trainer.max_steps=8 wandb.mode=disabled"
    return f"{training} evaluation.every=0 evaluation.steps=4 evaluation.scales=1,2 nightly.n={4 * n}"


def commands(side, n):
    """Yield each row's name and command line."""
    job = short_job(n)
    draw = f"--n {n} --steps 6"
    yield "pack", f"pack photos --out shards --size {side} --workers 0"
    yield "train", f"train demo --out base data.path=shards {job}"
    yield "train, finished", f"train demo --out base data.path=shards {job}"
    yield "submit --dry-run", f"submit demo --out sweep --dry-run seed={list(range(n))}".replace(", ", ",")
    yield "evaluate", f"evaluate base --n {8 * n} --steps 4 --scales 1,2"
    yield "evaluate --search", f"evaluate base --n {8 * n} --steps 4 --scales 1,2,3 --search"
    yield (
        "evaluate, two methods",
        f"evaluate base --n {8 * n} --steps 4 --scales 2,3 --method cfg --method apg",
    )
    yield "status", "status base"
    yield "export", "export base --out export"
    yield "score", f"score photos shards --features classifier --size {side}"
    for task in (*TASKS, *TUNING):
        reward = "reward=reward.py:red" if task in ("learned-h", *TUNING) else ""
        short = "trainer.max_steps=2 finetuning.steps=4" if task in TUNING else ""
        if task == "ddpo":
            short += " ddpo.group=2"
        yield f"train {task}", f"train {task} --out {task} base=base {job} {reward} {short}"
    for method, options in METHODS.items():
        yield (
            f"sample {method}",
            f"sample base --out by-{method.partition(':')[0]} {draw} --method {method} {options}",
        )
    images = {"controlnet": "--control photos/0/0.jpg", "ip-adapter": "--prompt-image photos/0/0.jpg"}
    for task in ("learned-h", *TASKS[3:]):
        yield f"sample {task}", f"sample {task} --out from-{task} {draw} {images.get(task, '')}"
    yield "export --merge", "export lora --out merged --merge"
    yield "nightly", "nightly base --now"


def jobs(side, n):
    """Yield each row's name and work, for the functions that do in Python what the commands do."""
    overrides = ["data.path=shards", *short_job(n).split()]
    model = ss.load("base")
    data = ss.ShardDataModule("shards")
    real, fake = data.images(torch.arange(32 * n))[0].chunk(2)
    grid = {"data": data, "n": 8 * n, "steps": 4, "scales": [1, 2], "features": "classifier"}

    def by_metric(kind):
        metric = kind("classifier", data=data)
        metric.update(real, real=True)
        metric.update(fake, real=False)
        metric.compute()

    yield "ss.train", partial(ss.train, "demo", "in-python", overrides)
    yield "ss.submit", partial(ss.submit, "demo", "submitted", overrides, dry_run=True)
    yield "ss.status", partial(ss.status, "base")
    yield "ss.nightly", partial(ss.nightly, "in-python")
    yield "ss.export", partial(ss.export, "base", "exported")
    yield "ss.save", partial(ss.save, model, "saved")
    yield "ss.load", partial(ss.load, "base")
    yield "ss.load, best", partial(ss.load, "base", best=True)
    yield "ss.write_samples", partial(ss.write_samples, model, "written", n=n, steps=6, scale=2)
    yield "ss.evaluate", partial(ss.evaluate, model, **grid)
    yield "ss.evaluate, own metric", partial(ss.evaluate, model, metrics={"red": red}, rank_by="red", **grid)
    yield "ss.score", partial(ss.score, fake, "shards", features="classifier")
    for name in ("FrechetDistance", "KernelDistance", "Precision", "Recall"):
        yield f"metrics.{name}", partial(by_metric, getattr(ss.metrics, name))


def functions(side, n):
    """Yield the rows that no command reaches. The mixture is exact, so they time the methods themselves."""
    dimensions = side * side // 32
    many = 256 * n
    toy = ss.GaussianMixture([1, 2], torch.eye(2, dimensions), torch.eye(dimensions).expand(2, -1, -1))
    yield "ss.ArrayDataModule", lambda: ss.ArrayDataModule("arrays.npz")
    yield "ss.ShardDataModule", lambda: ss.ShardDataModule("shards").images(torch.arange(32 * n))
    yield "GaussianMixture.draw", lambda: toy.draw(many)
    for sampler in ("multistep", "euler", "heun", "sde"):
        yield f"ss.sample {sampler}", partial(ss.sample, toy, many, sampler=sampler)
    steering = ss.steering
    yield "steering.smc", partial(steering.smc, toy, red, n=many)
    yield "steering.smc guided", partial(steering.smc, toy, red, n=many, proposal="guided")
    yield "steering.rejection", partial(steering.rejection, toy, red, n=many, bound=1)
    yield "steering.importance", partial(steering.importance, toy, red, n=many)
    yield "steering.best_of_n", partial(steering.best_of_n, toy, red, 4, many)
    yield "steering.doob", partial(steering.doob, toy, lambda x, t: red(x), many)
    yield "steering.doob_monte_carlo", partial(steering.doob_monte_carlo, toy, red, n=4 * n)


def rows(side, n):
    """Yield every row's name and work. Later rows are only made once the earlier ones have run."""
    for name, line in commands(side, n):
        yield name, partial(app, line.split(), standalone_mode=False)
    yield from jobs(side, n)
    yield from functions(side, n)


def measure(side, n, words):
    """Return the processor seconds of each row that is asked for, or that others need."""
    write_inputs(side, n)
    times = {}
    for name, work in rows(side, n):
        if name in NEEDED or not words or any(word in name for word in words):
            start = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                work()
            times[name] = time.process_time() - start
    return times


def report_start_up():
    """Report the wall-clock time of commands that should answer at once, from a new process."""
    for line in ("--help", "status base", "train demo --out new sede=1", "train demo --out new data.path=no"):
        run = partial(subprocess.run, [*COMMAND, *line.split()], capture_output=True)
        report(f"scoresteer {line}", [seconds(run) for _ in range(5)], " s")


def main(words):
    for module in ("peft", "transformers.models.dinov2", "scoresteer.jobs.training"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SCORESTEER_CACHE"] = os.environ["XDG_STATE_HOME"] = scratch
        times = {}
        for size, (side, n) in SIZES.items():
            os.chdir(tempfile.mkdtemp(dir=scratch))
            times[size] = measure(side, n, words)
        print(f"{'':28}{'small':>8}{'large':>8}{'ratio':>7}")
        for name, large in sorted(times["large"].items(), key=lambda row: -row[1]):
            small = times["small"][name]
            print(f"{name:28}{small:8.2f}{large:8.2f}{large / small:7.1f}")
        report_start_up()


if __name__ == "__main__":
    main(sys.argv[1:])
