"""What holds for every method: counters, bounded batches, decoded rewards, and clear errors."""

from functools import partial

import pytest
import torch

import scoresteer as ss
from scoresteer import steering
from scoresteer.diffusion import VP, Guided
from scoresteer.steering.population import pooled


def by_gradient(denoiser, reward, n, seed=0, condition=None, batch_size=None):
    guided = steering.RewardGuidance(denoiser, reward)
    return steering.Result(ss.sample(guided, n, condition, 8, seed, batch_size=batch_size), 0.0)


GRADIENT = {
    "gradient": by_gradient,
    "guided smc": partial(steering.smc, particles=5, steps=8, proposal="guided"),
}
BLACK_BOX = {
    "smc": partial(steering.smc, particles=5, steps=8),
    "importance": partial(steering.importance, particles=5, steps=8),
    "best of n": partial(steering.best_of_n, particles=5, steps=8),
    "rejection": partial(steering.rejection, bound=0.0, steps=8),
    "monte carlo h": partial(steering.doob_monte_carlo, steps=6, rollouts=8, rollout_steps=2),
}


def each(methods):
    return pytest.mark.parametrize("method", methods.values(), ids=methods)


def near_zero(x):
    return -x[:, 0].square() / 2


@each(GRADIENT | BLACK_BOX)
def test_a_sample_depends_on_seed_and_index_alone_and_batches_are_bounded(mixture, method):
    toy, batches = mixture(), []
    whole = method(toy, near_zero, n=10)
    torch.testing.assert_close(method(toy, near_zero, n=torch.tensor([7, 2])).samples, whole.samples[[7, 2]])
    assert not torch.isclose(method(toy, near_zero, n=10, seed=1).samples, whole.samples).any()

    toy.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    chunked = method(toy, lambda x: batches.append(len(x)) or near_zero(x), n=10, batch_size=3)
    torch.testing.assert_close(chunked.samples, whole.samples)
    assert chunked.log_z == pytest.approx(whole.log_z, abs=1e-4)
    assert max(batches) == 3


class Mirrored(Guided):
    def forward(self, x, t, condition=None):
        return self.base(x, t, condition)

    def decode(self, x):
        return -x


@each(GRADIENT | BLACK_BOX)
def test_rewards_see_decoded_samples(mixture, method):
    def right(x):
        return torch.nn.functional.logsigmoid(x[:, 0])

    through_decoder = method(Mirrored(mixture()), right, n=20).samples
    torch.testing.assert_close(through_decoder, method(mixture(), lambda x: right(-x), n=20).samples)


@each(GRADIENT | BLACK_BOX)
def test_each_sample_follows_its_own_label(mixture, method):
    toy, label = mixture(), torch.arange(90) % 3
    judge = partial(toy.log_joint, t=torch.tensor(0.3))
    x = method(toy, steering.Likelihood(judge, ["a", "b", "c"]), n=90, condition=["a", "b", "c"] * 30).samples
    assert (judge(x).argmax(1) == label).float().mean() > 0.65


def test_a_reward_without_a_target_leaves_the_condition_to_the_base(mixture):
    x = steering.smc(mixture(), lambda x: -x[:, 0], n=200, condition=1, steps=16).samples
    assert (mixture().log_joint(x, torch.tensor(0.0)).argmax(1) == 1).all()


@each(GRADIENT)
@pytest.mark.parametrize(
    "reward",
    [
        lambda x: x.detach()[:, 0],
        lambda x: x.numpy()[:, 0],
        lambda x: x[:, 0] > 0,
        lambda x: torch.nn.Linear(2, 1)(x.detach()),
    ],
    ids=["detached", "numpy", "boolean", "parameters only"],
)
def test_a_reward_with_no_gradient(mixture, method, reward):
    with pytest.raises(ss.UserError, match=r"has no gradient.*smc"):
        method(mixture(), reward, n=4)


@each(GRADIENT | BLACK_BOX)
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda x: x[:, 0] + torch.nan, "returned NaN"),
        (lambda x: x[:, 0] + torch.inf, "returned infinity"),
        (lambda x: x.mean(), "one number per sample"),
        (lambda x, label: x[:, 0], "steers toward a label"),
        ("jpeg", "load_reward"),
    ],
)
def test_bad_rewards(mixture, method, reward, message):
    with pytest.raises(ss.UserError, match=message):
        method(mixture(), reward, n=4)


@each(BLACK_BOX | {"one population": steering.smc, "guided smc": GRADIENT["guided smc"]})
def test_an_event_that_never_happens(mixture, method):
    with pytest.raises(ss.UserError, match="event never happened"):
        method(mixture(), steering.Event(lambda x: x[:, 0].square() + 1), n=16)


def test_monte_carlo_h_draws_again_what_missed_the_event(mixture):
    event, coarse = steering.Event(lambda x: 1 - x[:, 0]), {"steps": 6, "rollouts": 4, "rollout_steps": 2}
    assert (steering.doob_monte_carlo(mixture(), event, n=256, **coarse).samples[:, 0] >= 1).all()


def test_words_are_prompts_to_a_text_model_under_a_label_guide(mixture):
    base = mixture()
    base.conditions, base.read = ("text",), lambda words: {"text": words}
    reward = steering.Reward(lambda x, label: x[:, 0], base.classes)
    assert steering.RewardGuidance(base, reward).read(["a street"]) == {"text": ["a street"]}


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        (steering.rejection, {}, "set bound"),
        (steering.rejection, {"bound": -1.0}, "above bound=-1"),
        (steering.rejection, {"bound": 3.0, "budget": 5}, r"Only \d+ of .* budget=5"),
        (steering.smc, {"temperature": 0}, "temperature=0"),
        (steering.smc, {"particles": 0}, "particles=0"),
        (steering.smc, {"proposal": "guide"}, "Did you mean 'guided'"),
        (steering.smc, {"condition": [0, 1] * 50}, "set particles"),
    ],
)
def test_bad_arguments(mixture, method, arguments, message):
    with pytest.raises(ss.UserError, match=message):
        method(mixture(), near_zero, n=100, **arguments)


def test_partners_from_another_schedule_or_class_set(mixture):
    two = ss.GaussianMixture([1, 1], torch.eye(2), torch.eye(2).expand(2, 2, 2))
    for other, message in ((mixture(VP()), "another schedule"), (two, "another class set")):
        with pytest.raises(ss.UserError, match=message):
            steering.ClassifierGuidance(mixture(), other.log_joint)
        with pytest.raises(ss.UserError, match=message):
            steering.Autoguidance(mixture(), other, 2)
    with pytest.raises(ss.UserError, match="another class set"):
        ss.sample(steering.ClassifierGuidance(mixture(), lambda x, t: x), 2, 0)


@each(BLACK_BOX)
def test_figures_of_parts_pool_to_those_of_the_whole(mixture, method):
    parts = [method(mixture(), near_zero, n=index) for index in torch.arange(10).split(7)]
    assert pooled(parts) == pytest.approx(pooled([method(mixture(), near_zero, n=10)]), abs=1e-4)
