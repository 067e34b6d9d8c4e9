from functools import partial

import pytest
import torch
from torch import nn

import scoresteer as ss
from examples import guidance_on_mixtures as figures
from scoresteer import steering
from scoresteer.diffusion import EDM, VP, Flow
from tests.steering.problems import Quadratic

X, LABELS, T = (
    torch.linspace(-2, 2, 6).reshape(3, 2).double(),
    torch.tensor([2, 0, 1]),
    torch.tensor(0.6).double(),
)
GAUSSIAN = ss.GaussianMixture([1], [[1.0, -1.0]], [[[0.5, 0.3], [0.3, 0.4]]])
times = pytest.mark.parametrize(
    "t", [T, torch.tensor([0.3, 0.6, 0.9]).double()], ids=["shared", "per sample"]
)


def first(x):
    return x[:, 0]


@times
@pytest.mark.parametrize("schedule", [Flow(), VP(), EDM()], ids=["flow", "vp", "edm"])
@pytest.mark.parametrize("scale", [0, 1, 3.5])
def test_the_exact_classifier_gives_cfg(mixture, schedule, scale, t):
    toy = mixture(schedule)
    guided = steering.ClassifierGuidance(toy, toy.log_joint, scale)
    torch.testing.assert_close(
        guided(X, t, LABELS), steering.CFG(toy, scale)(X, t, LABELS), atol=1e-4, rtol=0
    )


def test_the_exact_classifier_gives_cfg_samples(mixture):
    toy = mixture()
    ours = ss.sample(steering.ClassifierGuidance(toy, toy.log_joint, 2), 200, "1")
    torch.testing.assert_close(ours, ss.sample(steering.CFG(toy, 2), 200, "1"), atol=2e-3, rtol=0)


def test_methods_compose(mixture):
    toy = mixture()
    classifier = partial(steering.ClassifierGuidance, classifier=toy.log_joint)
    for composed in (
        classifier(steering.CFG(toy, 2), scale=1),
        classifier(classifier(toy, scale=2), scale=1),
        steering.CFG(classifier(toy, scale=1.5), 2),
    ):
        torch.testing.assert_close(
            composed(X, T, LABELS), steering.CFG(toy, 3)(X, T, LABELS), atol=1e-4, rtol=0
        )
    twice = steering.RewardGuidance(steering.RewardGuidance(GAUSSIAN, first), first)
    torch.testing.assert_close(twice(X, T), steering.RewardGuidance(GAUSSIAN, first, 2)(X, T))


@times
def test_the_gradient_passes_through_the_jacobian(t):
    """For Gaussian data and a linear reward, and only with the Jacobian, it is the exact transform."""
    exact = steering.Doob(GAUSSIAN, Quadratic(GAUSSIAN, [2.0, 0.0]).log_h)
    torch.testing.assert_close(steering.RewardGuidance(GAUSSIAN, first, 2)(X, t), exact(X, t))
    x = ss.sample(steering.RewardGuidance(GAUSSIAN, first, 2), 10_000, sampler="sde", steps=32)
    torch.testing.assert_close(x.mean(0), torch.tensor([2.0, -0.4]), atol=0.03, rtol=0)


def test_ramps_intervals_and_normalisation():
    def shift(reward=first, **options):
        return steering.RewardGuidance(GAUSSIAN, reward, **options)(X, T) - GAUSSIAN(X, T)

    torch.testing.assert_close(shift(ramp="rising"), 0.4 * shift())
    torch.testing.assert_close(shift(ramp="falling"), 0.6 * shift())
    torch.testing.assert_close(shift(ramp=lambda level: level), 1.5 * shift())
    torch.testing.assert_close(shift(interval=(1, 2)), shift())
    assert not shift(interval=(0, 1)).any()
    unit = shift(normalize=True)
    torch.testing.assert_close(shift(lambda x: 1e-6 * first(x), normalize=True), unit)
    assert unit.square().mean(1).sqrt().tolist() == pytest.approx([0.6 / 0.52**0.5] * 3)
    assert not shift(lambda x: 0 * first(x), normalize=True).any()


def test_universal_guidance_toward_a_vector():
    target = torch.tensor([[2.0, torch.nan]]).expand(3, 2)
    guided = steering.UniversalGuidance(GAUSSIAN, steering.Likelihood(nn.Identity()), 3)
    by_hand = steering.RewardGuidance(GAUSSIAN, lambda x: -((first(x) - 2) ** 2) / 2, 3)
    torch.testing.assert_close(ss.sample(guided, 3, target), ss.sample(by_hand, 3))


def test_backward_guidance_descends_the_loss():
    absolute = steering.Likelihood(nn.Identity(), loss=lambda f, y: (f - y).square().sum(1))
    guided = steering.UniversalGuidance(GAUSSIAN, absolute, 0, backward_steps=3, backward_rate=0.25)
    torch.testing.assert_close(guided(X, T, torch.zeros_like(X)), GAUSSIAN(X, T) / 8)


def test_recurrence_keeps_the_base_law_and_strengthens_guidance(mixture):
    toy, recurrent = mixture(), partial(steering.Recurrent, repeats=3)
    x = ss.sample(toy, 8000, steps=200, sampler=recurrent)
    assert Quadratic(toy, [0.0, 0.0]).error(x) < 0.02
    assert not torch.allclose(x[:10], ss.sample(toy, 10, steps=200, sampler="ddim"), atol=0.1)

    judge = partial(toy.log_joint, t=torch.tensor(0.5))
    guided = steering.UniversalGuidance(toy, steering.Likelihood(judge, toy.classes), 0.3)
    once, thrice = (judge(ss.sample(guided, 2000, 2, sampler=s)).argmax(1) == 2 for s in ("ddim", recurrent))
    assert 0.25 < once.float().mean() < thrice.float().mean()


@times
def test_autoguidance(mixture, t):
    good = mixture()
    blurred = ss.GaussianMixture(good.weights, good.means, 2 * good.covariances)
    expected = blurred(X, t, LABELS) + 2.5 * (good(X, t, LABELS) - blurred(X, t, LABELS))
    torch.testing.assert_close(steering.Autoguidance(good, blurred, 2.5)(X, t, LABELS), expected)
    outside = steering.Autoguidance(good, blurred, 2.5, interval=(50, 60))
    torch.testing.assert_close(outside(X, t, LABELS), good(X, t, LABELS))


class Linear(nn.Linear):
    def forward(self, x, *_):
        return super().forward(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_any_grad_mode_and_no_parameter_gradients(mode):
    base, head = ss.NetworkDenoiser(Linear(2, 2), (2,)), Linear(2, 3)
    reward = steering.Likelihood(head, "abc")
    for guided in (steering.ClassifierGuidance(base, head), steering.UniversalGuidance(base, reward, 1, 2)):
        expected = guided(X.float(), T, LABELS)
        with mode():
            torch.testing.assert_close(guided(X.float(), T.clone(), LABELS.clone()), expected)
    with mode():
        steering.smc(base, reward, n=8, condition="b", steps=3, proposal="guided")
    assert all(parameter.grad is None for parameter in [*base.parameters(), *head.parameters()])


def test_diversity_shrinks_as_agreement_grows():
    agreement, entropy = zip(*(figures.agreement_and_diversity(s)[1:] for s in (1, 2, 5)), strict=True)
    assert agreement[0] < agreement[1] < agreement[2]
    assert entropy[0] > entropy[1] > entropy[2]


def test_the_middle_component_splits_at_large_scale_and_coarse_steps():
    def below_and_above(scale, step):
        along = figures.middle(scale, step).mean(1)
        return [(along < -3).float().mean().item(), (along > 3).float().mean().item()]

    assert min(below_and_above(120, 0.1)) > 0.4
    assert below_and_above(10, 0.1) == below_and_above(120, 0.01) == [0, 0]
