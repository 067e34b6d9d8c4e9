"""A network of the user's own, on arrays of numbers, from a config."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import scoresteer as ss
from scoresteer.records.run import Run
from tests.support import assert_identical, cli, curve, train

NETWORK = """
from pathlib import Path
from torch import nn
import scoresteer as ss

Path("ran").touch()

class Net(nn.Module):
    def __init__(self, shape, label, vector, width):
        super().__init__()
        self.embed, self.stem = ss.networks.Embedding(width, label, vector), nn.Linear(shape[-1], width)
        self.body = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, shape[-1]))

    def forward(self, x, u, condition):
        embedding = self.embed(u, condition)
        return self.body(self.stem(x) + embedding.view(len(x), *[1] * (x.ndim - 2), -1))

def other(): return 3
"""
KEYS = [
    "data={path: points.npz, batch_size: 64}",
    "model={network: 'net.py:Net'}",
    "model.arguments.width=32",
    "optimizer={lr: 2e-2, warmup: 0, decay: 0}",
    "trainer={max_steps: 4, precision: 32-true, accelerator: cpu, val_check_interval: 4}",
    "wandb.mode=disabled",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Far from unit scale: (1000 + 50 v, a constant), for a condition v."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "mine"))
    Path("net.py").write_text(f"# {tmp_path}{NETWORK}")
    v = np.random.default_rng(0).uniform(-1, 1, 512)
    samples = np.stack([1000 + 50 * v, np.full(512, 0.1)], 1)
    np.savez("points.npz", samples=samples, vectors=v, samples_val=samples[:9], vectors_val=v[:9])


def fit(out, *overrides):
    cli("train", "demo", "--out", out, *KEYS, *overrides)
    return Run(out)


def draw(model, out, *options):
    cli("sample", model, "--out", out, "--n", 8, "--vector", 0.5, *options)
    return np.load(f"{out}/samples.npz")["samples"]


def test_it_learns_in_the_datas_units_and_is_steered_in_them():
    run = fit("run", "trainer.max_steps=200", "trainer.val_check_interval=100", "optimizer.decay=0.9")
    samples = draw("run", "out")
    assert samples[:, 0].mean() == pytest.approx(1025, abs=4) and (samples[:, 1] == np.float32(0.1)).all()
    assert list(curve(run, "val/loss")) == [100, 200]
    Path("reward.py").write_text("def near(x): return -(x[:, 0] - 980).abs()")
    best = draw("run", "best", "--method", "best-of-n", "--reward", "reward.py:near", "--vector", "nan")
    assert np.median(best[1::2, 0]) == pytest.approx(980, abs=10)  # those with the null condition


def test_a_run_keeps_its_code_when_the_file_changes():
    whole, part = fit("whole"), fit("part", "trainer.max_steps=2")
    Path("net.py").write_text("raise SystemExit")
    with pytest.raises(ss.UserError, match="not the code that this run began with"):
        fit("part")
    with pytest.raises(ss.UserError, match=r"not the code of model\.digest"):
        cli("train", part.config, "--out", "new")
    with pytest.raises(ss.UserError, match="would overwrite"):
        fit(Path(shutil.copy("net.py", "network.py")).parent)
    cli("train", part.config, "--out", "part", "trainer.max_steps=4")
    assert_identical(part, whole)
    assert (draw("part", "a") == draw("whole", "b")).all()


def test_a_run_that_has_moved_goes_on(tmp_path, monkeypatch):
    run = fit("run", "trainer.max_steps=1")
    fit("run", "trainer.max_steps=2", f"model.network={Path('net.py').rename('moved.py')}:Net")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "cluster"))
    with pytest.raises(ss.UserError, match=r"scoresteer trust .*/run/network\.py:Net"):
        cli("train", run.config, "--out", "run", "trainer.max_steps=3")
    cli("trust", "run/network.py:Net")
    cli("train", run.config, "--out", "run", "trainer.max_steps=3")
    assert max(run.checkpoints()) == 3


def test_a_list_argument_is_swept_only_from_the_command_line():
    Path("job.yaml").write_text("model: {arguments: {widths: [8, 16]}}")
    submit = ["submit", "job.yaml", "--out", "runs", "--dry-run", *KEYS]
    assert "--array" not in cli(*submit) and "--array=0-2" in cli(*submit, "model.arguments.width=[1, 2, 3]")


def test_someone_elses_model_runs_no_code_until_it_is_trusted(tmp_path, monkeypatch):
    run = fit("run")
    expected = draw("run", "expected")
    cli("export", "run", "--out", "export")
    index = Path("export/scoresteer.json")
    assert str(tmp_path) not in index.read_text()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    monkeypatch.delitem(sys.modules, f"scoresteer_trusted_{run.describe()['config']['model']['digest']}")
    Path("ran").unlink()
    for model in ("run", "export", run.checkpoint(4)):
        with pytest.raises(ss.UserError, match=r"scoresteer trust FOLDER/network\.py:Net"):
            ss.load(model)
    assert not Path("ran").exists()
    cli("trust", "export/network.py:Net")
    assert (draw("export", "from-export") == expected).all() and (draw("run", "from-run") == expected).all()
    assert Path("run/network.py").read_text() == Path("net.py").read_text()

    index.write_text(index.read_text().replace("network.py:Net", "network.py:other"))
    with pytest.raises(ss.UserError, match="not trusted"):
        ss.load("export")


def test_fields_with_labels_take_a_built_in_backbone():
    fields = np.random.default_rng(0).normal([[[5]], [[-300]]], [[[0.1]], [[20]]], (32, 2, 4, 4))
    np.savez("fields.npz", X=fields, labels=["calm", "storm"] * 16)
    data = ss.ArrayDataModule("fields.npz", batch_size=32)
    x, condition = data.on_after_batch_transfer(next(iter(data.train_dataloader())))
    torch.testing.assert_close(torch.std_mean(x, (0, 2, 3), correction=0), (torch.ones(2), torch.zeros(2)))
    assert data.info.classes == ["calm", "storm"] and condition["label"].bincount().tolist() == [16, 16]
    model = ss.load(train("fields.npz", "run", "trainer.max_steps=1").path)
    torch.testing.assert_close(model.decode(x).sum(0), torch.tensor(fields.sum(0)).float())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.network=absent.py:Net", "absent.py does not exist"),
        ("model.network=net.py", "Write file.py:Class"),
        ("model.network=net.py:Nett", "Did you mean 'Net'"),
        ("model.arguments.depth=3", "do not fit.*depth"),
        ("model.network=null", "model.network is not set"),
        ("data.flip=true", "data.flip is for shards"),
        ("data.conditions=[label]", "has no labels"),
    ],
)
def test_mistakes_in_the_config(override, message):
    with pytest.raises(ss.UserError, match=message):
        fit("run", override)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"points": np.ones((4, 2))}, "has no sample array"),
        ({"x": np.ones((4, 2)), "y": np.ones(4)}, "array 'y' of no known use"),
        ({"x": np.ones((4, 2)), "vectors": np.ones(3)}, "unequal counts"),
        ({"x": np.array([[0], [np.nan]])}, "Sample 1 of .* holds NaN"),
        ({"x": np.ones((4, 8, 8), np.uint8)}, "scoresteer pack"),
        ({"x": np.ones((4, 2)), "x_val": np.ones((4, 3))}, "held-out arrays"),
        ({"x": np.ones((2, 2)), "labels": [0.5, 2]}, "`vectors`"),
        ({"x": [[0, 1.7e9], [1, 1.7e9 + 10]]}, "Coordinate 1 .* Subtract"),
        ({"x": np.array([{}, {}])}, "pickled"),
    ],
)
def test_mistakes_in_the_arrays(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(ss.UserError, match=message):
        ss.ArrayDataModule("bad.npz")


def test_what_needs_images_is_refused():
    fit("run")
    for command in (["evaluate", "run"], ["nightly", "run", "--now"]):
        with pytest.raises(ss.UserError, match="scores images"):
            cli(*command)
