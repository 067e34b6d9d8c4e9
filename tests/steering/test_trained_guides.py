"""Networks trained under a plain Trainer on the mixture, against its exact classifier and h."""

import pytest
import torch
from torch.utils.data import DataLoader

import scoresteer as ss
from scoresteer import steering
from scoresteer.lightning_modules.learned_h import LearnedH
from scoresteer.lightning_modules.predictors import CleanPredictor, NoisyClassifier, classification
from scoresteer.networks.predictor import Encoder, LogH, Predictor
from tests.steering.problems import mixture, problems
from tests.support import own_trainer

TOY, OPTIONS = mixture(2), {"optimizer": {"lr": 0.01}}
TIMES = {"mean": 0.3, "std": 1.2}


def small(outputs):
    torch.manual_seed(0)
    return Encoder((2,), outputs, width=16)


def fit(module, steps, target=lambda x, label: label):
    x, label = TOY.draw(steps * 512)
    batches = DataLoader(list(zip(x.split(512), target(x, label).split(512), strict=True)), batch_size=None)
    own_trainer(max_steps=steps).fit(module, batches)
    return module.averaged()


def test_the_noisy_classifier_learns_the_posterior_and_guides_to_its_class():
    module = NoisyClassifier(Predictor((2,), 3, TOY.schedule, TOY.classes, small(3)), TIMES, **OPTIONS)
    classifier, x = fit(module, 200), TOY.draw(2000, seed=1)[0]
    for t in torch.tensor([0.2, 0.6, 0.9]):
        noisy = TOY.schedule.diffuse(x, torch.randn_like(x), t)
        assert (classifier(noisy, t).softmax(1) - TOY.log_joint(noisy, t).softmax(1)).abs().mean() < 0.02
    assert module.latest["train/accuracy_by_noise/0.0-0.2"] > 0.98
    assert module.latest["train/accuracy_by_noise/0.8-1.0"] < 0.65
    assert abs(module.latest["train/overconfidence"]) < 0.02
    x = ss.sample(steering.ClassifierGuidance(TOY, classifier), 2000, 2)
    assert (TOY.log_joint(x, torch.tensor(0.0)).argmax(1) == 2).float().mean() > 0.95


def test_calibration_figures():
    figures = classification(torch.tensor([[0.7, 0.2, 0.1]]).log(), torch.tensor([1]))
    expected = {"loss": 1.6094, "accuracy": 0, "overconfidence": 0.7, "brier": 0.49 + 0.64 + 0.01}
    assert {name: value.item() for name, value in figures.items()} == pytest.approx(expected, abs=1e-4)


def test_a_clean_predictor_of_a_continuous_target_guides_to_it():
    predictor = fit(
        CleanPredictor(Predictor((2,), 1, network=small(1)), **OPTIONS), 60, lambda x, _: x[:, 1:]
    )
    guided = steering.UniversalGuidance(
        TOY, steering.Likelihood(predictor), 1, backward_steps=3, backward_rate=0.3
    )
    assert (ss.sample(guided, 500, torch.tensor([[-1.5]]))[:, 1] + 1.5).abs().median() < 0.1


@pytest.mark.parametrize("tilt", problems(2).values(), ids=problems(2))
def test_learned_h(tilt):
    h = fit(LearnedH(LogH((2,), TOY.schedule, network=small(1)), tilt.reward, times=TIMES, **OPTIONS), 200)
    result = steering.doob(TOY, h, steps=32)
    assert tilt.error(result.samples) < 0.05
    assert result.log_z == pytest.approx(tilt.log_z, abs=0.05)


def test_learned_h_for_each_label_of_a_huge_reward():
    def reward(x, label):
        return 1000 + 2 * TOY.log_joint(x, torch.tensor(0.0)).log_softmax(1)[range(len(x)), label]

    model = LogH((2,), TOY.schedule, ["2", "0"], small(2))
    h = fit(LearnedH(model, steering.Reward(reward, TOY.classes), 2.0, times=TIMES, **OPTIONS), 100)
    result = steering.doob(TOY, h, 1000, condition="2", steps=32)
    assert (TOY.log_joint(result.samples, torch.tensor(0.0)).argmax(1) == 2).float().mean() > 0.9
    assert result.log_z == pytest.approx(500 + TOY.weights[2].log().item(), abs=0.1)


def test_an_event_that_never_happens():
    with pytest.raises(ss.UserError, match="event never happened"):
        fit(LearnedH(LogH((2,), TOY.schedule), steering.Event(lambda x: 100 - x[:, 0])), 1)


def test_a_guide_on_a_base_that_reads_text_is_scored_on_data_without_captions(tiny_shards):
    base = ss.NetworkDenoiser(
        ss.networks.Transformer((3, 8, 12), width=16, depth=1, heads=2, text=4), (3, 8, 12)
    )
    base.conditions = ("text",)
    data = ss.ShardDataModule(tiny_shards)
    reward = {"methods": "importance", "reward": lambda x: x.mean((1, 2, 3)), "options": {"particles": 2}}
    result = ss.evaluate(base, data=data, n=4, steps=2, scales=[1], features="classifier", **reward)
    assert result.complete
