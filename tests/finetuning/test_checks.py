"""The checks for reward hacking keep their weights, and outlast damage to their files."""

import shutil

import pytest

import scoresteer as ss
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run
from tests.finetuning.test_runs import figures, tune
from tests.support import cli

JOB = ["trainer.max_steps=8", "checkpoint={every: 0, keep: 1}", "evaluation.every=1000"]


@pytest.fixture(scope="module", autouse=True)
def hacking_after_step_two():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Check, "symptoms", lambda check, base: ["all alike"] if check.step > 2 else [])
        patch.setattr("scoresteer.jobs.training.write_report", lambda run: None)
        yield


@pytest.fixture(scope="module")
def base(tiny_run, tmp_path_factory):
    return shutil.copytree(tiny_run.path, tmp_path_factory.mktemp("checks") / "base")


@pytest.fixture(scope="module")
def hacked(base, hacking_after_step_two):
    return tune("ddpo", base, base.parent / "hacked", *JOB)


@pytest.fixture
def copy(hacked, tmp_path):
    return Run(shutil.copytree(hacked.path, tmp_path / "run"))


def test_the_weights_of_the_last_check_that_passed_are_kept(base, copy):
    assert list(copy.checkpoints()) == [2, 8]
    tune("ddpo", base, copy.path, *JOB, "trainer.max_steps=10", "evaluation.n=14")  # this drops the checks
    assert 2 in copy.checkpoints()


@pytest.mark.parametrize(("step", "content"), [(0, b""), (4, b"\0\0"), (8, b'{"step": 8}'), (8, b"[]")])
def test_a_damaged_check_is_passed_over_or_made_again(base, hacked, copy, step, content):
    (copy.path / FOLDER / f"step-{step:08d}.json").write_bytes(content)
    cli("status", copy.path)
    assert Check.all_in(copy.path / FOLDER)[0] == Check.all_in(hacked.path / FOLDER)[0]
    tune("ddpo", base, copy.path, *JOB)
    steps = [check.step for check in Check.all_in(copy.path / FOLDER)]
    assert steps == ([0, 2, 6, 8] if step == 4 else [0, 2, 4, 6, 8])
    assert figures(copy)[-5:] == figures(hacked)[-5:]


def test_a_runaway_kl_is_a_divergence(base, tmp_path):
    (base.parent / "red.py").write_text("def red(x): return x[:, 0].mean((1, 2))")
    red = f"{base.parent / 'red.py'}:red"
    with pytest.raises(ss.UserError, match="diverged: the median kl"):
        tune("adjoint", base, tmp_path, f"reward={red}", "optimizer.lr=0.3", "finetuning.watch_every=1")
    assert Check.all_in(tmp_path / FOLDER)[-1].step == max(Run(tmp_path).checkpoints(), default=0)
