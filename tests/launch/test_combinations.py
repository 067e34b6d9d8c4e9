"""Every task with every kind of base: resumed, scored, exported, and on two ranks."""

import json
import shutil
import sys
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
import torch

import scoresteer as ss
from scoresteer.networks import checkpoints
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from tests.adapters.conftest import ddpm
from tests.launch.test_own_network import NETWORK
from tests.support import assert_identical, cli, spawn, tiny_vae, train

pytestmark = pytest.mark.xdist_group("combinations")  # one worker, so that each run is trained once
TASKS = get_args(Config.model_fields["task"].annotation)
TUNING = ("ddpo", "draft", "adjoint")
UNSHARDED = ("learned-h", *TUNING)
ENCODER = Path(__file__).parents[1] / "formats" / "version-1" / "encoder"
SHORT = [
    "data.batch_size=4",
    "optimizer={lr: 1e-3, warmup: 0}",
    "trainer={max_steps: 2, precision: 32-true, accelerator: cpu}",
    "evaluation={every: 0, n: 3, steps: 2, scales: [2]}",
    "checkpoint.every=1",
    "wandb.mode=disabled",
]
# Two ranks meet once and run every job, because starting them costs more than all the jobs do.
RANKS = """
import json, sys
from scoresteer.launch import processes
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.records.run import Run
from scoresteer.settings.job import Trainer

with processes.joined(Trainer(devices=2, accelerator="cpu")) as layout:
    from scoresteer.jobs import training
    from scoresteer.lightning_modules import finetuning
    training.write_report, finetuning.CALIBRATION = lambda run: None, 8
    for out, (config, *overrides) in json.loads(sys.argv[1]).items():
        training.train(build_config(read_keys(config, overrides)), Run(out), layout)
"""


@pytest.fixture(autouse=True)
def cheaply(monkeypatch):
    """A report's plots, and measuring the spread of a reward, would take longer than these jobs."""
    monkeypatch.setattr("scoresteer.lightning_modules.finetuning.CALIBRATION", 8)
    for command in ("training", "evaluation"):
        monkeypatch.setattr(f"scoresteer.jobs.{command}.write_report", lambda run: None)


@pytest.fixture(scope="module")
def run_of(tiny_shards, tmp_path_factory):
    """Gives the two-step run of a task on a kind of base, which it trains once."""
    folder = tmp_path_factory.mktemp("combinations")
    (folder / "net.py").write_text(NETWORK.replace('Path("ran").touch()', ""))
    (folder / "reward.py").write_text("def blue(x): return x[:, 2].mean((1, 2))")
    tiny_vae().save_pretrained(folder / "vae")
    ddpm().save_pretrained(folder / "ddpm")
    bases = {
        "transformer": [],
        "unet": ["model={backbone: unet, unet: {widths: [8, 8], blocks: 1}}"],
        "latents": [f"data.autoencoder={folder / 'vae'}", "model.transformer.patch=2"],
        "own": [f"model.network={folder / 'net.py'}:Net", "model.arguments.width=8"],
    }
    reward = f"reward={folder / 'reward.py'}:blue"
    keys = dict.fromkeys(TUNING, (reward, "finetuning={steps: 2, visits: 1}"))
    keys["ddpo"] = (*keys["ddpo"], "ddpo={group: 2, updates: 2}")
    keys |= {"learned-h": [reward], "ip-adapter": [f"ip_adapter.encoder={ENCODER}"]}

    def run_of(task, base):
        if not (run := Run(folder / f"{task}-{base}")).checkpoints():
            short = SHORT if task in TUNING else [*SHORT, "trainer.val_check_interval=2"]
            if task == "dsm":
                return train(tiny_shards, run.path, *short, *bases[base], "optimizer.lr=0.02")
            pretrained = [f"base={folder / 'ddpm'}", f"data.path={tiny_shards}", "data.size=8"]
            on = pretrained if base == "diffusers" else [f"base={run_of('dsm', base).path}"]
            cli("train", task, "--out", run.path, *short, *on, *keys.get(task, ()))
        return run

    return run_of


def pictures(model, out, task, picture):
    asked = {"controlnet": ["--control", picture], "ip-adapter": ["--prompt-image", picture]}.get(task, [])
    cli("sample", model, "--out", out, "--n", 2, "--scale", 1, *asked)
    return [path.read_bytes() for path in sorted(out.glob("images/*"))]


@pytest.mark.parametrize(
    ("task", "base"), [*product(TASKS, ["unet", "latents", "own"]), *product(TASKS[1:], ["diffusers"])]
)
def test_it_trains_and_is_scored_on_each_kind_of_base(task, base, run_of):
    if base == "own" and task in ("adapter", "controlnet", "ip-adapter"):
        with pytest.raises(ss.UserError, match=r"no blocks of a known kind|cannot copy the encoder"):
            run_of(task, base)
        return
    [cell] = json.loads(cli("evaluate", run_of(task, base).path, "--json"))["cells"]
    assert cell["distance"] > 0


@pytest.mark.parametrize(("task", "base"), [*((task, "transformer") for task in TASKS), ("dsm", "latents")])
def test_it_resumes_evaluates_and_exports(task, base, run_of, tmp_path):
    run = run_of(task, base)
    resumed = Run(shutil.copytree(run.path, tmp_path / "resumed"))
    resumed.checkpoint(2).unlink()
    cli("train", resumed.config, "--out", resumed.path)
    assert_identical(resumed, run)

    result = json.loads(cli("evaluate", resumed.path, "--json"))
    assert [cell["distance"] > 0 for cell in result["cells"]] == [True]
    picture = next(resumed.evaluations.glob("step-*/*.png"))
    cli("export", resumed.path, "--out", tmp_path / "export")
    exported = pictures(tmp_path / "export", tmp_path / "a", task, picture)
    assert len(exported) == 2 and exported == pictures(run.path, tmp_path / "b", task, picture)


def test_two_ranks_train_what_one_does(run_of, tmp_path):
    cases = [(task, "transformer", "ddp") for task in TASKS] + [("dsm", b, "ddp") for b in ("latents", "own")]
    cases += [(task, "transformer", "fsdp") for task in TASKS[1:] if task not in UNSHARDED]
    cases += [("dsm", "unet", "fsdp")]
    alone = {str(tmp_path / "-".join(case)): run_of(*case[:2]) for case in cases}
    jobs = {
        out: [str(run.config), f"trainer.strategy={case[2]}"]
        for (out, run), case in zip(alone.items(), cases, strict=True)
    }
    spawn(json.dumps(jobs), launcher=[sys.executable, "-c", RANKS])
    for out, run in alone.items():  # the first step's momenta are its gradients
        one, two = (checkpoints.read(r.checkpoint(1))["optimizer"] for r in (run, Run(out)))
        size = max(value.abs().max().item() for key, value in one.items() if key.endswith(":momentum"))
        torch.testing.assert_close(
            two, one, rtol=1e-2, atol=1e-3 * size, msg=lambda m, out=out: f"{out}: {m}"
        )
        assert size > 0 and 2 in Run(out).checkpoints()


@pytest.mark.parametrize("task", UNSHARDED)
def test_what_cannot_be_sharded_is_refused(task, run_of, tmp_path):
    with pytest.raises(ss.UserError, match="DDP only"):
        cli(
            "submit",
            run_of(task, "transformer").config,
            "--out",
            tmp_path,
            "trainer.strategy=fsdp",
            "--dry-run",
        )


@pytest.mark.parametrize("task", TASKS[1:])
def test_only_a_denoiser_trains_on_arrays(task, run_of, tmp_path):
    (arrays := tmp_path / "points.npz").touch()
    with pytest.raises(ss.UserError, match="trains on shards of images"):
        cli("train", run_of(task, "transformer").config, "--out", tmp_path / "run", f"data.path={arrays}")
