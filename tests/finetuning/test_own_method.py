"""A fine-tuning method of the user's own, from the command line."""

import shutil

import pytest
import torch

import scoresteer as ss
from scoresteer.files import remove
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run
from tests.finetuning.test_runs import tune
from tests.support import assert_identical, cli, curve

CODE = """
import scoresteer as ss

def red(x):
    return x[:, 0].mean((1, 2))

class LastSteps(ss.Finetuning):
    def __init__(self, model, reward, attached=1, **options):
        super().__init__(model, reward, **options)
        self.attached = attached

    def losses(self, model, x, condition, randomness):
        paths = self.roll_out(condition, randomness, self.attached)
        rewards, gradient = self.ascent(paths)
        gain = (gradient * paths.samples).flatten(1).sum(1)
        return self.regularised(rewards, gain, self.visit(paths, randomness))

class NoTuning(ss.ConditionalDSM): ...
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("scoresteer.jobs.training.write_report", lambda run: None)
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_it_trains_resumes_and_exports_as_the_built_in_one(file, run_copy, tmp_path, monkeypatch, capsys):
    reward = f"reward={file}:red"
    keys = [reward, f"task={file}:LastSteps", "objective.attached=2"]
    own = tune("draft", run_copy.path, tmp_path / "own", *keys)
    assert "· kl " in capsys.readouterr().err
    built_in = tune("draft", run_copy.path, tmp_path / "built-in", reward, "draft.last=2")
    assert_identical(own, built_in)
    assert curve(own, "train/reward") == curve(built_in, "train/reward")
    assert [check.step for check in Check.all_in(own.path / FOLDER)] == [0, 2, 4]

    resumed = Run(shutil.copytree(own.path, tmp_path / "resumed"))
    remove(resumed.checkpoint(4))
    assert_identical(tune("draft", run_copy.path, resumed.path, *keys), own)

    file.unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "trusts-nothing"))
    cli("export", own.path, "--out", tmp_path / "export", "--step", 4)
    samples = ss.sample(ss.load(tmp_path / "export"), 2, steps=2)
    assert torch.equal(samples, ss.sample(ss.load(built_in.path, step=4), 2, steps=2))


def test_a_reward_needs_a_finetuning(file, run_copy, tmp_path):
    with pytest.raises(ss.UserError, match=r"Subclass ss\.Finetuning"):
        tune("draft", run_copy.path, tmp_path / "run", f"task={file}:NoTuning")
