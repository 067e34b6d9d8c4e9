"""What an objective has beside its model, and what it leaves of torch's global generator."""

import os
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import scoresteer as ss
from scoresteer import ranks
from scoresteer.files import remove
from scoresteer.records.run import Run
from tests.support import assert_identical, cli, curve, final_state, spawn, torchrun, train, train_arguments
from tests.training.test_objective import MLP, batches, own_trainer

JOB = [
    f"task={__file__}:Weighted",
    "evaluation.every=0",
    "trainer.max_steps=6",
    "checkpoint.every=3",
    "optimizer.clip=0.1",
]


class Weighted(ss.ConditionalDSM):
    """Learns the loss's log variance, by a scalar and by a network of the noise level."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        torch.manual_seed(ranks.rank())  # the ranks must come to agree
        self.log_variance = nn.Parameter(torch.zeros(()))
        self.by_noise = nn.Sequential(nn.Linear(1, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
        self.frozen = nn.Linear(1, 1).requires_grad_(False)

    def losses(self, model, x, condition, randomness):
        values, fraction = super().losses(model, x, condition, randomness)
        log_variance = self.log_variance + self.by_noise(fraction[:, None])[:, 0]
        return {"loss": values["loss"] / log_variance.exp() + log_variance}, fraction


@pytest.fixture(scope="module")
def weighted(tiny_shards, tmp_path_factory):
    return train(tiny_shards, tmp_path_factory.mktemp("weighted") / "run", *JOB)


def test_they_are_trained_and_clipped_under_a_trainer_of_ones_own(mixture):
    module = Weighted(ss.NetworkDenoiser(MLP(label=3), (2,)), optimizer={"clip": 1e-3})
    before = {name: p.clone() for name, p in module.named_parameters() if not name.startswith("model.")}
    own_trainer(max_steps=1).fit(module, batches(*mixture().draw(8), size=8))
    unchanged = {name for name, p in before.items() if torch.equal(p, module.get_parameter(name))}
    assert unchanged == {"frozen.weight", "frozen.bias"}
    gradients = [p.grad for p in module.parameters() if p.requires_grad]
    assert nn.utils.get_total_norm(gradients) == pytest.approx(1e-3, rel=1e-3)


def test_they_resume_exactly_and_stay_out_of_the_model(weighted, tiny_shards, tiny_run, tmp_path):
    assert final_state(weighted)["objective"]["log_variance"] != 0
    assert not any(name.startswith("frozen") for name in final_state(weighted)["objective"])
    resumed = Run(shutil.copytree(weighted.path, tmp_path / "run"))
    remove(resumed.checkpoint(6))
    train(tiny_shards, resumed.path, *JOB)
    assert_identical(resumed, weighted)
    torch.testing.assert_close(final_state(resumed), final_state(weighted), rtol=0, atol=0)
    cli("export", weighted.path, "--out", tmp_path / "export")
    assert ss.load(tmp_path / "export").state_dict().keys() == final_state(tiny_run)["weights"].keys()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_them_as_one_does(weighted, tiny_shards, tmp_path, strategy):
    launcher = [*torchrun(2), "-m", "scoresteer"]
    two = Run(tmp_path / "two")
    arguments = train_arguments(tiny_shards, two.path, *JOB, f"trainer.strategy={strategy}")
    spawn(*arguments, launcher=launcher, env=importing_the_tests())
    assert final_state(two)["objective"]["log_variance"] != 0
    torch.testing.assert_close(final_state(two), final_state(weighted), rtol=1e-3, atol=1e-4)
    assert curve(two, "train/gradient_norm") == pytest.approx(
        curve(weighted, "train/gradient_norm"), rel=1e-4
    )


def importing_the_tests():
    """Return an environment in which a script elsewhere can import this file."""
    return os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


def test_training_leaves_the_global_generator_to_the_user(mixture):
    class Drawing(pl.Callback):
        def __init__(self):
            self.drawn = []

        def on_train_start(self, trainer, module):
            torch.manual_seed(7)

        def on_train_batch_end(self, *arguments):
            self.drawn.append(torch.rand(()))

    network = MLP(label=3)
    network.body.insert(0, nn.Dropout(0.5))
    drawing = Drawing()
    module = ss.ConditionalDSM(ss.NetworkDenoiser(network, (2,)))
    own_trainer(max_steps=3, callbacks=[drawing]).fit(module, batches(*mixture().draw(24), size=8))
    torch.manual_seed(7)
    assert drawing.drawn == [torch.rand(()) for _ in range(3)]


def test_each_moves_at_its_multiple_of_the_schedules_rate(mixture):
    def first_update(multipliers):
        torch.manual_seed(0)
        module = Weighted(ss.NetworkDenoiser(MLP(label=3), (2,)), optimizer={"lr": 0.01, "decay": 1})
        module.lr_multipliers = multipliers
        before = {name: p.clone() for name, p in module.named_parameters()}
        own_trainer(max_steps=1).fit(module, batches(*mixture().draw(8), size=8))
        return {name: p - before[name] for name, p in module.named_parameters()}

    plain = first_update({})
    scaled = first_update({"by_noise.1.weight": 3, "by_noise.3": 0, "by_noise": 0.5, "log_variance": 10})
    assert plain["log_variance"].abs().item() == pytest.approx(0.005, rel=1e-3)  # half way down the schedule
    expected = {"by_noise.1.weight": 3, "by_noise.3.weight": 0, "by_noise.3.bias": 0, "log_variance": 10}
    for name, update in plain.items():
        multiplier = expected.get(name, 0.5 if name.startswith("by_noise") else 1)
        torch.testing.assert_close(scaled[name], multiplier * update, rtol=1e-3, atol=1e-6)
