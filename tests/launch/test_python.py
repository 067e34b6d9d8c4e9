"""The Python functions that stand behind the commands."""

import json
import linecache
import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import scoresteer as ss
from scoresteer.records.run import Run
from tests.support import (
    CLASSES,
    TINY,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    own_trainer,
    spawn,
    torchrun,
)

WIDTH = 16


def keys(shards, **changes):
    """The tiny job as Python would give it."""
    tiny = {
        "data": {"path": shards, "batch_size": np.int64(8)},
        "optimizer": {"lr": 5e-3, "decay": 0.5},
        "model.transformer": {"width": 32, "depth": 2, "heads": 2, "patch": 4},
        "trainer": {"max_steps": 12, "precision": "32-true", "accelerator": "cpu"},
        "trainer.log_every_n_steps": 2,
        "trainer.val_check_interval": 4,
        "evaluation": {"n": 13, "steps": 2, "scales": (1, 3), "every": 6},
        "checkpoint.every": 4,
        "wandb.mode": "disabled",
    }
    return tiny | changes


def fit(module, data, steps=3):
    own_trainer(max_steps=steps).fit(module, data)
    return module.averaged()


def drawn(model, condition=None):
    return ss.sample(model, 3, condition, steps=3)


def test_train_makes_the_commands_run_and_leaves_the_process_as_it_was(tiny_shards, tiny_run, tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    run = ss.train("demo", tmp_path / "run", keys(tiny_shards))
    assert handlers == [
        signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    ]
    assert_identical(Run(run.path), tiny_run)
    assert (run.step, list(run.curve())) == (12, [2, 4, 6, 8, 10, 12])
    with pytest.raises(ss.UserError, match="Did you mean 'train/loss'"):
        run.curve("train/los")
    assert run.result.best.distance == tiny_run.results()[-1].best.distance
    assert "&lt;h1&gt;run" in run._repr_html_() and "<b>" not in run._repr_html_()

    exported = ss.export(run, tmp_path / "export")
    assert exported.step == 12 and torch.equal(drawn(ss.load(exported), 1), drawn(ss.load(run), 1))
    assert [entry.step for entry in ss.nightly(run).entries] == list(Run(run.path).checkpoints())
    [overview] = ss.status(run).runs
    assert overview.progress.state == "finished" and repr(ss.status(run)) + "\n" == cli("status", run.path)


def test_ctrl_c_saves_and_the_same_call_resumes(tiny_shards, tiny_run, tmp_path, monkeypatch):
    losses = ss.ConditionalDSM.losses

    def interrupted(module, *arguments):
        if module.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return losses(module, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ss.ConditionalDSM, "losses", interrupted)
        ss.train("demo", tmp_path, keys(tiny_shards))
    assert list(Run(tmp_path).checkpoints()) == [3]
    assert_identical(Run(ss.train("demo", tmp_path, keys(tiny_shards)).path), tiny_run)


def test_train_starts_its_ranks_without_running_the_caller_again(tiny_shards, tiny_run, tmp_path):
    run = ss.train("demo", tmp_path, keys(tiny_shards, **{"trainer.devices": 2}))
    assert_equal_to_rounding(Run(run.path), tiny_run)
    assert run.result.best.distance == pytest.approx(tiny_run.results()[-1].best.distance, rel=1e-2)


def test_a_script_under_torchrun_shares_its_work(tiny_shards, tiny_run, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, scoresteer as ss, torch\n"
        "with ss.distributed():\n"
        "    assert torch.distributed.get_world_size() == 2\n"
        "    ss.train('demo', sys.argv[1], sys.argv[2:])\n"
        "    assert ss.nightly(sys.argv[1]).entries\n"
    )
    launcher = [*torchrun(2), tmp_path / "script.py"]
    spawn(tmp_path / "run", f"data.path={tiny_shards}", *TINY, launcher=launcher)
    assert_equal_to_rounding(Run(tmp_path / "run"), tiny_run)


def test_mistakes_are_named(tiny_shards, tmp_path):
    for changes, message in [
        ({"optimizer.rate": 1}, "Unknown key 'optimizer.rate'"),
        ({"lora.rank": 2}, "no effect"),
        ({"seed": object()}, "not a object"),
        ({"slurm.directives": ["--export=ALL,TOKEN=hunter2"]}, "stays private"),
    ]:
        with pytest.raises(ss.UserError, match=message):
            ss.train("demo", tmp_path / "run", keys(tiny_shards, **changes))
    assert not (tmp_path / "run").exists()


def test_submit_sweeps_a_list(tiny_shards, tmp_path):
    changes = {"seed": [0, 1], "slurm.gpus": 4}
    submission = ss.submit("demo", tmp_path, keys(tiny_shards, **changes), dry_run=True)
    assert [path.name for path in submission.runs] == ["000-seed=0", "001-seed=1"]
    assert "--gpus-per-node=4" in submission.script and not list(tmp_path.iterdir())


def test_load_gives_the_settings_that_sample_takes(run_copy, tmp_path):
    cli("evaluate", run_copy.path, "--scales", "1,3,5", "--steps", "1,3", "--ema", "0.02,0.15", "--n", 20)
    summary = json.loads(
        cli("sample", run_copy.path, "--out", tmp_path, "--n", 2, "--label", 2, "--npz", "--json")
    )
    best = ss.load(run_copy.path, best=True)
    assert (best.settings.scale, best.settings.steps, best.settings.ema) == (
        summary["scale"],
        summary["steps"],
        summary["ema"],
    )
    pixels = (best.sample(2, 2).clamp(-1, 1).permute(0, 2, 3, 1) + 1) * 127.5
    assert np.abs(pixels.numpy() - np.load(tmp_path / "samples.npz")["arr_0"]).max() <= 0.51


def test_a_model_at_its_best_is_not_guided_twice(run_copy, tiny_shards, tmp_path):
    grid = {"scales": [3], "steps": 3, "n": 20, "features": "classifier"}
    best = ss.load(run_copy.path, best=True)
    best = type(best)(best.base, replace(best.settings, scale=3.0, steps=3))
    expected = ss.evaluate(best.base, data=tiny_shards, **grid).best.distance
    assert ss.evaluate(best, data=tiny_shards, **grid).best.distance == expected

    for name, given in {"default": {}, "given": {"scale": 3}}.items():
        samples = ss.write_samples(best, tmp_path / name, n=2, label=2, npz=True, **given)
        pixels = (best.sample(2, 2).clamp(-1, 1).permute(0, 2, 3, 1) + 1) * 127.5
        assert (samples.scale, samples.steps) == (3, 3)
        assert np.abs(pixels.numpy() - np.load(tmp_path / name / "samples.npz")["arr_0"]).max() <= 0.51


def squashed(x):
    return torch.tanh(x)


class Bare(nn.Module):
    """It takes its labels as a tensor, as a loader of one's own gives them."""

    def __init__(self, depth=1):
        super().__init__()
        self.depth = depth
        self.label = nn.Embedding(4, WIDTH)
        self.layers = nn.ModuleList(nn.Conv2d(WIDTH if k else 3, WIDTH, 1) for k in range(depth))
        self.head = nn.Conv2d(WIDTH, 3, 1)

    def forward(self, x, u, condition):
        for layer in self.layers:
            x = squashed(layer(x))
        if condition is not None:
            x = x + self.label(condition + 1)[..., None, None]
        return self.head(x)


@pytest.mark.parametrize("kind", ["transformer", "unet", "own"])
def test_a_model_from_ones_own_trainer_opens_everywhere(kind, tiny_shards, tmp_path):
    data = ss.ShardDataModule(tiny_shards, batch_size=8)
    shape = data.info.shape
    if kind == "own":
        network = Bare(depth=2)
        pixels, labels = data.images(torch.arange(24))
        data = torch.utils.data.DataLoader(list(zip(pixels / 127.5 - 1, labels, strict=True)), 8)
    elif kind == "unet":
        network = ss.networks.UNet(shape, widths=[8], blocks=1, label=3)
    else:
        network = ss.networks.Transformer(shape, width=16, depth=2, heads=2, patch=4, label=3)
    denoiser = ss.NetworkDenoiser(network, shape, ss.diffusion.VP(), "clean", CLASSES)
    model = fit(ss.ConditionalDSM(denoiser, optimizer={"lr": 0.05}), data)
    saved = ss.save(model, tmp_path / "model")
    assert torch.equal(drawn(ss.load(saved), "blue"), drawn(model, "blue"))
    assert not torch.equal(drawn(model, "blue"), drawn(model, 0))

    spawn("sample", saved.path, "--out", tmp_path / "samples", "--n", 2, "--label", "blue", "--scale", 2)
    options = ["--data", tiny_shards, "--out", tmp_path, "--features", "classifier", "--n", 6, "--steps", 2]
    cells = json.loads(cli("evaluate", saved.path, *options, "--json"))["cells"]
    assert len({cell["distance"] for cell in cells}) == 5
    with pytest.raises(ss.UserError, match="already holds files"):
        ss.save(model, saved.path)


CELLS = [
    "import torch\nimport torch.nn.functional as F\nfrom torch import nn\nimport scoresteer as ss",
    "x = object()  # not the x of the class's methods",
    """
class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed = ss.networks.Embedding(width, vector=1)
        self.stem, self.head = nn.Linear(2, width), nn.Linear(width, 2)

    def forward(self, x, u, condition):
        return self.head(F.silu(self.stem(x) + self.embed(u, condition)))

raise SystemExit("the rest of the cell must never run again")
""",
    """
class Doubled(ss.ConditionalDSM):
    def losses(self, *arguments):
        values, fraction = super().losses(*arguments)
        return values | {"doubled": 2 * values["loss"]}, fraction
""",
]


@pytest.fixture
def notebook(monkeypatch):
    """The names of a notebook that has run `CELLS`, whose text only the line cache knows."""
    names = {"__name__": "__main__"}
    for number, cell in enumerate(CELLS):
        file = f"<cell {number}>"
        monkeypatch.setitem(linecache.cache, file, (len(cell), None, cell.splitlines(True), file))
        try:
            exec(compile(cell, file, "exec"), names)
        except SystemExit:
            continue
    return names


def test_a_notebooks_network_is_saved_as_source_that_others_must_trust(notebook, tmp_path, monkeypatch):
    model = ss.NetworkDenoiser(notebook["Net"](width=12), (2,))
    with pytest.raises(ss.UserError, match="`arguments`"):
        ss.save(model, tmp_path / "model")
    assert not list(tmp_path.glob("model/*"))
    ss.save(model, tmp_path / "model", arguments={"width": 12})
    spawn(
        "sample", tmp_path / "model", "--out", tmp_path / "samples", "--n", 3, "--vector", 0.5, "--steps", 3
    )
    expected = drawn(model, torch.tensor([[0.5]]))
    torch.testing.assert_close(
        torch.from_numpy(np.load(tmp_path / "samples/samples.npz")["samples"]), expected
    )

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
    with pytest.raises(ss.UserError, match="not trusted"):
        ss.load(tmp_path / "model")


def test_a_notebooks_objective_trains_and_resumes(notebook, tiny_shards, tmp_path):
    job = keys(tiny_shards, task=notebook["Doubled"], **{"evaluation.every": 0})
    ss.train("demo", tmp_path, job | {"trainer.max_steps": 2})
    run = ss.train("demo", tmp_path, job | {"trainer.max_steps": 4})
    assert run.curve("train/doubled") == pytest.approx({step: 2 * loss for step, loss in run.curve().items()})
    assert "class Doubled" in (tmp_path / "objective.py").read_text() and run.step == 4


class Weighted(ss.ConditionalDSM):
    weight = 1.0

    def losses(self, *arguments):
        values, fraction = super().losses(*arguments)
        return values | {"weight": torch.full_like(values["loss"], self.weight)}, fraction


def test_an_attribute_that_was_set_after_the_class_is_trained_with(tiny_shards, tmp_path, monkeypatch):
    job = keys(tiny_shards, task=Weighted, **{"evaluation.every": 0, "trainer.max_steps": 2})
    monkeypatch.setattr(Weighted, "weight", 5.0)
    assert ss.train("demo", tmp_path, job).curve("train/weight") == {2: 5.0}


@pytest.mark.parametrize("name", ["losses", "denoise"])
def test_a_method_that_was_set_after_the_class_is_refused(tiny_shards, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Weighted, name, squashed, raising=False)
    with pytest.raises(ss.UserError, match=f"Weighted.{name} was set after"):
        ss.train("demo", tmp_path, keys(tiny_shards, task=Weighted))


@pytest.mark.parametrize("kind", ["LoRA", "Residual", "ControlNet", "Full"])
def test_an_adapter_from_ones_own_trainer_is_saved(kind, tiny_run, tiny_shards, tmp_path):
    base = ss.load(shutil.copytree(tiny_run.path, tmp_path / "base"), device="cpu")
    adapter = getattr(ss.adapters, kind)(base)
    module = ss.Adaptation(ss.adapters.Adapted(base, adapter), optimizer={"lr": 0.01})
    model = fit(module, ss.ShardDataModule(tiny_shards, batch_size=8))
    condition = {"label": torch.tensor([1])} | model.derive(torch.eye(8, 12).expand(1, 3, 8, 12), {})
    loaded = ss.load(ss.save(model, tmp_path / "adapter"), device="cpu")
    torch.testing.assert_close(drawn(loaded, condition), drawn(model, condition))
    assert (drawn(loaded, condition) - drawn(base, 1)).abs().max() > 1e-3


def test_what_cannot_be_built_again_is_refused(tiny_run, tmp_path):
    model = ss.load(tiny_run.path)
    with pytest.raises(ss.UserError, match="Guidance is applied after loading"):
        ss.save(ss.steering.CFG(model, 2), tmp_path)
    with pytest.raises(ss.UserError, match="the DataModule that the model trained on"):
        ss.save(model, tmp_path, data="shards")
    network = Bare()
    network.head.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ss.UserError, match="gives other outputs"):
        ss.save(ss.NetworkDenoiser(network, (3, 8, 12), classes=CLASSES), tmp_path)


class Guide(ss.NoisyClassifier):
    pass


def test_an_objective_for_a_guide_is_refused_as_a_task(tiny_shards, tmp_path):
    with pytest.raises(ss.UserError, match="trains a guide"):
        ss.train("demo", tmp_path, keys(tiny_shards, task=Guide))


@pytest.mark.parametrize("labels", [["cat", "dog"], np.array(["cat", "dog"]), [0, None]])
def test_score_refuses_labels_that_are_no_indices(labels):
    images = torch.zeros(2, 3, 8, 8, dtype=torch.uint8)
    with pytest.raises(ss.UserError, match="Labels should be class indices"):
        ss.score(images, images, labels=labels)
