"""Every method that aims at p(x) exp(r(x) / temperature) / Z, against tilts with closed forms."""

import math
from functools import partial

import pytest
import torch

import scoresteer as ss
from scoresteer import steering
from scoresteer.diffusion import EDM, VP
from tests.steering.problems import HalfSpace, Quadratic, mixture, problems

TILTS = {f"{name}-{d}": tilt for d in (2, 16) for name, tilt in problems(d).items()}
LINEAR, EVENT = TILTS["linear-2"], TILTS["half-space-2"]
tilts = pytest.mark.parametrize("tilt", TILTS.values(), ids=TILTS)


def assert_reaches(tilt, result, weights=0.02, log_z=0.05):
    assert tilt.error(result.samples) < weights
    assert result.log_z == pytest.approx(tilt.log_z, abs=log_z)


@tilts
def test_the_closed_forms_agree_with_exact_draws(tilt):
    x, component = tilt.mixture.draw(100_000)
    weight = tilt.reward(x).double().exp()
    assert weight.mean().log().item() == pytest.approx(tilt.log_z, abs=0.03)
    torch.testing.assert_close(component.bincount(weight) / weight.sum(), tilt.weights, atol=0.008, rtol=0)
    assert tilt.error(x) > 0.4  # so a method that does nothing fails the tests below

    t = torch.tensor(0.5)  # h is the conditional mean of the weight, so their products with x_t agree
    noisy = tilt.schedule.diffuse(x, torch.randn(x.shape, generator=torch.Generator().manual_seed(0)), t)
    residual = (weight - tilt.log_h(noisy, t).exp()) / weight.mean()
    assert (residual[:, None] * noisy).mean(0).abs().max() < 0.03


@tilts
@pytest.mark.parametrize("proposal", ["base", "guided"])
def test_smc(tilt, proposal):
    result = steering.smc(tilt.mixture, tilt.reward, proposal=proposal)
    assert_reaches(tilt, result)
    assert 1 < result.lowest_ess <= result.ess <= 4096
    assert (result.ancestors < 4096) == (result.lowest_ess < min(2048, result.ess))  # it resampled on the way


@tilts
def test_rejection(tilt):
    result = steering.rejection(tilt.mixture, tilt.reward, bound=tilt.bound)
    assert_reaches(tilt, result)
    assert result.acceptance == pytest.approx(math.exp(tilt.log_z - tilt.bound), rel=0.06)


@tilts
def test_exact_h(tilt):
    assert_reaches(tilt, steering.doob(tilt.mixture, tilt.log_h))


@pytest.mark.parametrize("tilt", problems(2).values(), ids=problems(2))
def test_monte_carlo_h(tilt):
    assert_reaches(tilt, steering.doob_monte_carlo(tilt.mixture, tilt.reward, n=768), weights=0.05)


def test_importance_resampling():
    assert_reaches(LINEAR, steering.importance(LINEAR.mixture, LINEAR.reward, n=16384))


@pytest.mark.parametrize("method", [steering.smc, steering.importance])
def test_a_population_for_each_sample(method):
    result = method(LINEAR.mixture, LINEAR.reward, n=1024, particles=48, steps=24)
    assert_reaches(LINEAR, result, weights=0.04)


@pytest.mark.parametrize("schedule", [VP(), EDM()], ids=["vp", "edm"])
@pytest.mark.parametrize("proposal", ["base", "guided"])
def test_temperature_and_other_schedules(mixture, schedule, proposal):
    toy = mixture(schedule)
    result = steering.smc(toy, lambda x: x[:, 0], temperature=0.5, n=4096, seed=0, proposal=proposal)
    assert_reaches(Quadratic(toy, [2.0, 0.0]), result)


@pytest.mark.parametrize(
    "method",
    [
        partial(steering.rejection, n=256, bound=5),
        partial(steering.importance, n=1024),
        partial(steering.doob_monte_carlo, n=32, steps=8, rollouts=2),
    ],
)
def test_the_temperature_divides_the_reward(method):
    def reward(x):
        return 4 + x[:, 0].tanh()

    halved = {"bound": 2.5} if "bound" in method.keywords else {}
    warm = method(LINEAR.mixture, reward, 2.0)
    scaled = method(LINEAR.mixture, lambda x: reward(x) / 2, **halved)
    torch.testing.assert_close(warm.samples, scaled.samples)
    assert warm.log_z == pytest.approx(scaled.log_z)


@pytest.mark.parametrize("proposal", ["base", "guided"])
def test_error_falls_with_particles_and_steps(proposal):
    def error(n, steps):
        run = partial(steering.smc, EVENT.mixture, EVENT.reward, n=n, steps=steps, proposal=proposal)
        return sum(
            EVENT.error(r.samples) + abs(r.log_z - EVENT.log_z) for r in (run(seed=s) for s in range(4))
        )

    fine = error(4096, 32)
    assert fine < error(128, 32) / 2
    assert fine < error(4096, 4) / 2


@pytest.mark.parametrize("proposal", ["base", "guided"])
def test_z_is_unbiased_however_few_the_particles(proposal):
    """The mean over many populations of 4: it needs carried weights and the proposal's correction."""
    result = steering.smc(
        LINEAR.mixture, LINEAR.reward, n=8000, particles=4, steps=24, proposal=proposal, threshold=0.8
    )
    assert result.log_z == pytest.approx(LINEAR.log_z, abs=0.025)


def test_smc_reaches_an_event_too_rare_for_importance_sampling():
    rare = HalfSpace(mixture(2), [-1.0, 0.0], -3.6)
    assert rare.log_z < -11
    result = steering.smc(rare.mixture, rare.reward, steps=128, proposal="guided")
    assert (result.samples[:, 0] >= 3.6).all()
    assert result.log_z == pytest.approx(rare.log_z, abs=1)


@pytest.mark.parametrize(
    "reward",
    [
        steering.Event(lambda x: EVENT.half_space(x) <= 0),
        lambda x: torch.where(EVENT.half_space(x) <= 0, 0, -math.inf).numpy(),
    ],
    ids=["boolean", "minus infinity"],
)
def test_events_that_say_nothing_of_distance(reward):
    assert_reaches(EVENT, steering.smc(EVENT.mixture, reward, n=16384, steps=32))


def test_huge_rewards_stay_in_log_space():
    result = steering.smc(LINEAR.mixture, lambda x: LINEAR.reward(x) + 5000)
    assert LINEAR.error(result.samples) < 0.02
    assert result.log_z - 5000 == pytest.approx(LINEAR.log_z, abs=0.05)


def test_any_prefix_is_a_fair_sample():
    assert LINEAR.error(steering.smc(LINEAR.mixture, LINEAR.reward).samples[:400]) < 0.08


@pytest.mark.parametrize("monte_carlo", [False, True])
def test_doob_tilts_the_starting_law(monte_carlo):
    """White data make the prior exact at any T. At alpha_T^2 = 0.6, a plain start loses 0.6 of the mean."""
    tilt = Quadratic(ss.GaussianMixture([1], [[0.0]], [[[1.0]]], VP(t_max=0.5)), [1.0])
    if monte_carlo:
        run = partial(steering.doob_monte_carlo, tilt.mixture, tilt.reward, steps=24, rollout_steps=2)
    else:
        run = partial(steering.doob, tilt.mixture, tilt.log_h)
    assert run(n=2048, starts=256).samples.mean().item() == pytest.approx(1, abs=0.08)
    assert run(n=2048, starts=1).samples.mean().item() == pytest.approx(0.4, abs=0.08)


def test_best_of_two_normals():
    toy = ss.GaussianMixture([1], [[0.0]], [[[1.0]]])
    best = steering.best_of_n(toy, lambda x: x[:, 0], particles=2, n=20_000).samples
    assert best.mean().item() == pytest.approx(1 / math.sqrt(math.pi), abs=0.02)
