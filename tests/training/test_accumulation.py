"""Splitting the global batch: into parts that fit the device, and into unequal ones."""

import logging
import shutil

import pytest
import torch

import scoresteer as ss
from scoresteer.callbacks import accumulation as choosing
from scoresteer.callbacks.accumulation import accumulation, pass_bytes
from scoresteer.diffusion.randomness import Randomness
from scoresteer.networks.transformer import Transformer
from scoresteer.optim.memory import PeakMemory
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from tests.support import assert_equal_to_rounding, assert_identical, curve, own_trainer, train


@pytest.mark.parametrize(
    ("world", "fitting", "parts"),
    [(1, 8, 32), (1, 100, 4), (1, 999, 1), (32, 8, 1), (32, 0, 8), (3, 100, 1), (6, 10, 5), (24, 1, 10)],
)
def test_a_batch_of_256_takes_few_parts_and_equal_ones_if_it_can(world, fitting, parts):
    assert accumulation(256, world, fitting) == parts


@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_rehearsed_samples_predict_the_memory_of_many(checkpointed):
    def example(samples):
        return torch.randn(samples, 1, 32, 32)

    network = Transformer((1, 32, 32), width=32, depth=4, heads=2, patch=2)
    model = ss.NetworkDenoiser(network, (1, 32, 32))
    module = ss.ConditionalDSM(model, execution={"checkpoint_activations": checkpointed})
    module.trainer = own_trainer()
    fixed, per_sample = pass_bytes(module, example)
    module.configure_model()
    with PeakMemory() as memory:
        figures, _ = module.losses(model, example(16), None, Randomness.of(0, torch.arange(16)))
        figures["loss"].mean().backward()
    assert fixed + 16 * per_sample == pytest.approx(memory.peak, rel=0.1)


def test_a_small_device_trains_and_resumes_the_same_run(tiny_shards, tiny_run, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "scoresteer")
    monkeypatch.setattr(choosing, "device_memory", lambda device: 450_000)
    small = train(tiny_shards, tmp_path / "small", "evaluation.every=0")
    assert "and accumulates" in caplog.text
    assert_equal_to_rounding(small, tiny_run)
    assert curve(small, "val/loss") == pytest.approx(curve(tiny_run, "val/loss"), rel=1e-4)

    def resumed(name):
        shutil.copytree(small.path, tmp_path / name, ignore=shutil.ignore_patterns("step-00000012*"))
        return train(tiny_shards, Run(tmp_path / name).path, "evaluation.every=0")

    assert_identical(resumed("again"), small)
    monkeypatch.undo()
    assert_equal_to_rounding(resumed("on a larger one"), tiny_run)


def test_an_objective_that_cannot_run_before_its_hooks_is_not_measured(
    tiny_shards, tiny_run, tmp_path, monkeypatch, caplog
):
    losses = ss.ConditionalDSM.losses
    monkeypatch.setattr(choosing, "device_memory", lambda device: 450_000)
    monkeypatch.setattr(ss.ConditionalDSM, "on_fit_start", lambda self: setattr(self, "teacher", losses))
    monkeypatch.setattr(ss.ConditionalDSM, "losses", lambda self, *arguments: self.teacher(self, *arguments))
    assert_identical(train(tiny_shards, tmp_path, "evaluation.every=0"), tiny_run)
    assert "no attribute 'teacher'" in caplog.text and "trainer.accumulate_grad_batches" in caplog.text


def test_unequal_parts_train_as_the_whole_batch_does(tiny_shards, tiny_run, tmp_path):
    run = train(tiny_shards, tmp_path, "trainer.accumulate_grad_batches=3", "evaluation.every=0")
    assert_equal_to_rounding(run, tiny_run)
    for key in ("train/loss", "train/gradient_norm", "val/loss"):
        assert curve(run, key) == pytest.approx(curve(tiny_run, key), rel=1e-4)


def test_a_batch_that_cannot_be_split_is_refused_with_the_nearest_that_can():
    config = Config(data={"path": "shards", "batch_size": 256})
    for ranks in (3, 6, 24, 256):
        config.check_batch(ranks)
    with pytest.raises(ss.UserError, match=r"Set data.batch_size=512"):
        config.check_batch(512)
    with pytest.raises(ss.UserError, match=r"nearest that does is data.batch_size=264"):
        config.with_value("reward", "jpeg").check_batch(24)
