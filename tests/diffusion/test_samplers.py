import math

import pytest
import torch

import scoresteer as ss
from scoresteer.diffusion import Discrete, Randomness, integrate
from scoresteer.diffusion.schedules import SCHEDULES
from scoresteer.diffusion.solvers import SOLVERS

ALL = SCHEDULES | {"discrete": Discrete(tuple(torch.linspace(1e-4, 0.02, 1000).tolist()))}
schedules = pytest.mark.parametrize("schedule", ALL.values(), ids=ALL)


def assert_recovers(toy, x, weight=0.01, mean=0.03, covariance=0.02):
    component = toy.log_joint(x, torch.tensor(0.0)).argmax(1)
    for k in range(3):
        members = x[component == k].double()
        assert len(members) / len(x) == pytest.approx(toy.weights[k].item(), abs=weight)
        torch.testing.assert_close(members.mean(0), toy.means[k], atol=mean, rtol=0)
        torch.testing.assert_close(members.T.cov(), toy.covariances[k], atol=covariance, rtol=0)


@schedules
@pytest.mark.parametrize(("sampler", "steps"), [("euler", 100), ("heun", 30), ("multistep", 30), ("sde", 40)])
def test_every_sampler_recovers_the_mixture(mixture, schedule, sampler, steps):
    toy = mixture(schedule)
    assert_recovers(toy, ss.sample(toy, 40_000, steps=steps, sampler=sampler))


def test_multistep_is_good_at_twelve_steps(mixture):
    assert_recovers(mixture(), ss.sample(mixture(), 40_000, steps=12))


@schedules
@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("heun", 2), ("multistep", 3)])
def test_order_of_convergence(mixture, schedule, sampler, order):
    """Given its component the flow is linear: x_0 = mu + Sigma^1/2 C_T^-1/2 (x_T - alpha_T mu)."""
    toy = mixture(schedule)
    randomness, label = Randomness.of(0, torch.arange(30)), torch.arange(30) % 3
    alpha, sigma = schedule(schedule.times(1)[0])
    start = sigma * randomness.normal((2,)).double()
    gain = (toy.variances / (alpha**2 * toy.variances + sigma**2)).sqrt()
    transport = (toy.axes * gain[:, None] @ toy.axes.mT)[label]
    exact = toy.means[label] + (transport @ (start - alpha * toy.means[label])[..., None])[..., 0]

    coarse, fine = (
        (
            integrate(toy, start, schedule.times(steps), label, SOLVERS[sampler](schedule), randomness)
            - exact
        ).norm()
        for steps in (128, 256)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("sampler", ["multistep", "sde"])
def test_a_sample_depends_on_seed_and_index_alone(mixture, sampler):
    toy = mixture()
    whole = ss.sample(toy, 10, sampler=sampler)
    torch.testing.assert_close(ss.sample(toy, 10, sampler=sampler, batch_size=3), whole)
    torch.testing.assert_close(ss.sample(toy, torch.tensor([7, 2]), sampler=sampler), whole[[7, 2]])
    assert not torch.isclose(ss.sample(toy, 10, sampler=sampler, seed=1), whole).any()


@pytest.mark.parametrize("condition", [1, "1", [1], torch.tensor(1), {"label": torch.ones(500).long()}])
def test_conditions_in_every_form(mixture, condition):
    x = ss.sample(mixture(), 500, condition)
    torch.testing.assert_close(x.mean(0), torch.tensor([1.5, 1.5]), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"condition": 3}, "from 0 to 2"),
        ({"condition": "cat"}, "Unknown label 'cat'"),
        ({"condition": [0, 1]}, "2 rows"),
        ({"condition": torch.zeros(4, 2)}, "not on a vector"),
        ({"steps": 0}, "steps=0"),
        ({"sampler": "huen"}, "Did you mean 'heun'"),
    ],
)
def test_bad_requests(mixture, arguments, message):
    with pytest.raises(ss.UserError, match=message):
        ss.sample(mixture(), 4, **arguments)


def test_exact_draws(mixture):
    assert_recovers(mixture(), mixture().draw(40_000)[0])
