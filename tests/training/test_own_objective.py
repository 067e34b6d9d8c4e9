"""`task=file.py:Class`, from training to export, on the example of an auxiliary loss."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import scoresteer as ss
from scoresteer import signals
from scoresteer.diffusion import Randomness
from scoresteer.files import remove
from scoresteer.records.run import Run
from tests.support import cli, curve, during_step, final_state, latest_result, spawn, train, train_arguments
from tests.training.test_objective import MLP, batches, own_trainer

EXAMPLE = Path(__file__).parents[2] / "examples" / "auxiliary_loss.py"
TASK = [f"task={EXAMPLE}:Thumbnail", "objective.weight=0.5"]
JOB = [*TASK, "evaluation.every=0", "trainer.max_steps=8"]


def stopped(shards, out, *overrides):
    """Return a run that got SIGTERM in its third step."""
    with during_step(3, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(signals.Stopped):
        train(shards, out, *overrides)
    assert max(Run(out).checkpoints()) == 3
    return Run(out)


@pytest.fixture(scope="module")
def whole(tiny_shards, tmp_path_factory):
    return train(tiny_shards, tmp_path_factory.mktemp("thumbnail") / "run", *JOB)


def test_the_example_is_short_and_its_figures_are_logged(whole):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    for split in ("train", "val"):
        denoising = curve(whole, f"{split}/denoising")
        thumbnail = curve(whole, f"{split}/thumbnail")
        expected = {step: denoising[step] + 0.5 * thumbnail[step] for step in denoising}
        assert curve(whole, f"{split}/loss") == pytest.approx(expected)
    assert thumbnail[8] < thumbnail[4]


def test_stopped_resumed_scored_and_exported(whole, tiny_shards, tiny_run, tmp_path, monkeypatch, capsys):
    run = stopped(tiny_shards, tmp_path / "run", *JOB)
    train(tiny_shards, run.path, *JOB)
    assert final_state(run)["objective"].keys() == {"projector.weight", "projector.bias"}
    assert len(final_state(run)["averages"]) == 2
    torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "100% step 8" in line]
    assert "· denoising " in line and "· thumbnail " in line and "loss" not in line

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "trusts-nothing"))
    cli("nightly", run.path, "--now")
    assert latest_result(run).step == 8
    cli("export", run.path, "--out", tmp_path / "export")
    exported = ss.load(tmp_path / "export")
    assert exported.state_dict().keys() == ss.load(tiny_run.path).state_dict().keys()
    assert torch.equal(ss.sample(exported, 2, steps=2), ss.sample(ss.load(whole.path), 2, steps=2))
    assert str(EXAMPLE.parent) not in (tmp_path / "export" / "scoresteer.json").read_text()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_resume_it_exactly_and_train_it_as_one_does(whole, tiny_shards, tmp_path, strategy):
    job = [*JOB, "trainer.devices=2", f"trainer.strategy={strategy}", "execution.checkpoint_activations=true"]
    two = Run(tmp_path / "two")
    spawn(*train_arguments(tiny_shards, two.path, *job))
    uninterrupted = final_state(two)
    torch.testing.assert_close(uninterrupted, final_state(whole), rtol=1e-3, atol=1e-4)
    assert curve(two, "val/thumbnail") == pytest.approx(curve(whole, "val/thumbnail"), rel=1e-3)
    remove(two.checkpoint(8))
    assert "Resuming from step 4" in spawn(*train_arguments(tiny_shards, two.path, *job)).stderr
    torch.testing.assert_close(final_state(two), uninterrupted, rtol=0, atol=0)


def test_a_run_keeps_its_code_and_needs_trust_elsewhere(whole, tiny_shards, tmp_path, monkeypatch):
    file = Path(shutil.copy(EXAMPLE, tmp_path / "mine.py"))
    job = [*JOB, f"task={file}:Thumbnail"]
    run = stopped(tiny_shards, tmp_path / "run", *job)
    theirs = Run(shutil.copytree(run.path, tmp_path / "theirs"))
    file.write_text("raise SystemExit")
    with pytest.raises(ss.UserError, match="not the code that this run began with"):
        train(tiny_shards, run.path, *job)
    cli("train", run.config, "--out", run.path)
    torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)
    assert (run.path / "objective.py").read_bytes() == EXAMPLE.read_bytes()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone-else"))
    with pytest.raises(ss.UserError, match=r"scoresteer trust .*/theirs/objective\.py:Thumbnail"):
        cli("train", theirs.config, "--out", theirs.path)
    assert max(theirs.checkpoints()) == 3
    cli("trust", f"{theirs.path}/objective.py:Thumbnail")
    cli("train", theirs.config, "--out", theirs.path)
    torch.testing.assert_close(final_state(theirs), final_state(whole), rtol=0, atol=0)


def test_on_a_base_it_trains_a_lora(tiny_run, tmp_path):
    keys = ["trainer={max_steps: 2, accelerator: cpu}", "data.batch_size=8", "evaluation.every=0"]
    cli(
        "train",
        "lora",
        "--out",
        tmp_path / "run",
        f"base={tiny_run.path}",
        *TASK,
        *keys,
        "wandb.mode=disabled",
    )
    saved = final_state(Run(tmp_path / "run"))
    assert all("lora_" in name for name in saved["weights"]) and "projector.weight" in saved["objective"]
    cli("export", tmp_path / "run", "--out", tmp_path / "export")
    tuned = ss.sample(ss.load(tmp_path / "export"), 2, steps=2)
    assert torch.equal(tuned, ss.sample(ss.load(tmp_path / "run"), 2, steps=2))
    assert not torch.equal(tuned, ss.sample(ss.load(tiny_run.path), 2, steps=2))


MISTAKES = """
import torch
import scoresteer as ss

class Plain: ...

class Tuning(ss.Finetuning): ...

class Closed(ss.ConditionalDSM):
    def __init__(self, model):
        super().__init__(model)

class Rates(ss.ConditionalDSM):
    def __init__(self, model, rates, **options):
        super().__init__(model, **options)
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.lr_multipliers = rates
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TASK[0], "objective.wieght=1"], r"takes no objective\.wieght\. Did you mean 'weight'"),
        ([TASK[0], "objective.seed=1"], r"takes no objective\.seed"),
        ([TASK[0], "objective.block=2"], "no block 2"),
        (["objective.weight=1"], r"objective\.weight"),
        (["task=mine.py:Plain"], "is not an objective"),
        (["task=mine.py:Tuning"], "needs the keys base and reward"),
        (["task=mine.py:Closed"], r"cannot be built.*\*\*options"),
        (["task=mine.py:Rates"], "missing a required argument: 'rates'"),
        (["task=mine.py:Rates", "objective.rates={scael: 2}"], "Did you mean 'scale'"),
        (["task=mine.py:Rates", "objective.rates={model: 2}"], "of the objective's own"),
        (["task=mine.py:Rates", "objective.rates={scale: -1}"], "0 or more"),
    ],
)
def test_mistakes_are_refused_before_the_run_begins(tiny_shards, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MISTAKES)
    with pytest.raises(ss.UserError, match=message):
        train(tiny_shards, "run", *overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss, "returned a Tensor"),
        (lambda loss: {"loss": loss}, "returned a dict"),
        (lambda loss: ss.Losses({"error": loss}), "no figure named 'loss'"),
        (lambda loss: ss.Losses({"loss": loss.mean()}), "Take no mean"),
    ],
)
def test_losses_of_another_form_are_explained(mixture, result, message):
    class Wrong(ss.ConditionalDSM):
        def losses(self, *arguments):
            return result(self.denoise(*arguments).loss)

    with pytest.raises(ss.UserError, match=message):
        own_trainer(max_steps=1).fit(
            Wrong(ss.NetworkDenoiser(MLP(), (2,))), batches(torch.ones(4, 2), size=4)
        )


def test_denoise_gives_what_the_model_saw(mixture):
    model = ss.NetworkDenoiser(MLP(label=3), (2,))
    seen = []
    model.register_forward_hook(lambda module, inputs, output: seen.append((*inputs, output)))
    x, labels = mixture().draw(64)
    module = ss.ConditionalDSM(model, loss={"weighting": "clean", "condition_dropout": 0.5})
    step = module.denoise(model, x, labels, Randomness.of(0, torch.arange(64)))
    [(noisy, t, condition, estimate)] = seen
    torch.testing.assert_close((step.noisy, step.t, step.condition), (noisy, t, condition), rtol=0, atol=0)
    torch.testing.assert_close(noisy, (1 - t[:, None]) * x + t[:, None] * step.noise)
    torch.testing.assert_close(step.loss, (estimate - x).square().mean(1))
    assert (condition == -1).any()


def test_a_module_that_the_objective_imports_changes_only_by_consent(tiny_shards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "weighting.py").write_text("WEIGHT = 1")
    (tmp_path / "mine.py").write_text(
        "import weighting, scoresteer\nclass Mine(scoresteer.ConditionalDSM): ..."
    )
    job = [f"task={tmp_path}/mine.py:Mine", "evaluation.every=0"]
    train(tiny_shards, tmp_path / "run", *job, "trainer.max_steps=2")
    (tmp_path / "weighting.py").write_text("WEIGHT = 20")
    with pytest.raises(ss.UserError, match="imports has changed") as refusal:
        train(tiny_shards, tmp_path / "run", *job, "trainer.max_steps=3")
    consent = str(refusal.value).split()[-1].removesuffix(".")
    train(tiny_shards, tmp_path / "run", *job, "trainer.max_steps=3", consent)
    assert max(train(tiny_shards, tmp_path / "run", *job, "trainer.max_steps=4").checkpoints()) == 4


def test_two_slips_of_a_subclass_are_named():
    class Misnamed(ss.ConditionalDSM):
        def loss(self, model, x, condition, randomness):
            return x.sum()

    with pytest.raises(ss.UserError, match="Override `losses`"):
        Misnamed(ss.NetworkDenoiser(torch.nn.Linear(2, 2), (2,)))
    with pytest.raises(ss.UserError, match="Linear is no Denoiser"):
        ss.ConditionalDSM(torch.nn.Linear(2, 2))
