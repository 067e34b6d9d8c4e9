import math

import pytest
import torch

import scoresteer as ss
from scoresteer.diffusion import VP, Discrete, Flow, Randomness
from scoresteer.diffusion.conditions import drop
from scoresteer.diffusion.losses import denoising_loss, loss_weight, training_times
from scoresteer.diffusion.predictions import from_clean, to_clean
from scoresteer.diffusion.schedules import SCHEDULES
from scoresteer.settings.training import Times

BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
ALL = SCHEDULES | {"discrete": Discrete(tuple(BETAS.tolist()))}
schedules = pytest.mark.parametrize("schedule", ALL.values(), ids=ALL)
LEVELS = torch.tensor([0.02, 0.3, 1.0, 7.0, 60.0], dtype=torch.float64)
CLEAN, NOISE = Randomness.of(0, torch.arange(10)).normal((2,)).double().chunk(2)


@schedules
def test_time_inverts_the_noise_level(schedule):
    torch.testing.assert_close(schedule.level(schedule.time(LEVELS)), LEVELS)
    times = schedule.times(7)
    assert times[0] == pytest.approx(schedule.t_max) and times[-1] == 0 and (times.diff() < 0).all()


def test_discrete_schedule_is_the_product_of_its_betas():
    alpha, _ = ALL["discrete"](torch.arange(1, 1001).double())
    torch.testing.assert_close(alpha**2, (1 - BETAS).cumprod(0))


@schedules
def test_mixture_score_is_the_gradient_of_its_log_density(mixture, schedule):
    toy, t = mixture(schedule), schedule.time(LEVELS)
    x = schedule.diffuse(CLEAN, NOISE, t).requires_grad_()
    alpha, sigma = (value[:, None, None] for value in schedule(t))
    covariances = alpha[..., None] ** 2 * toy.covariances + sigma[..., None] ** 2 * torch.eye(2)
    log_joint = torch.distributions.MultivariateNormal(alpha * toy.means, covariances).log_prob(x[:, None])
    log_joint = log_joint + toy.weights.log()
    torch.testing.assert_close(toy.log_joint(x, t), log_joint)
    for label, density in [(None, log_joint.logsumexp(1)), (torch.full((5,), 2), log_joint[:, 2])]:
        (score,) = torch.autograd.grad(density.sum(), x, retain_graph=True)
        torch.testing.assert_close(toy.predict("score", x, t, label), score)


@pytest.mark.parametrize(
    ("schedule", "kind", "target"),
    [
        (Flow(), "velocity", lambda t: NOISE - CLEAN),
        (VP(), "velocity", lambda t: (-t / 2).exp() * NOISE - (1 - (-t).exp()).sqrt() * CLEAN),
        (VP(), "noise", lambda t: NOISE),
        (VP(), "score", lambda t: -NOISE / (1 - (-t).exp()).sqrt()),
        (SCHEDULES["edm"], "clean", lambda t: CLEAN),
    ],
)
def test_predictions_and_their_losses(schedule, kind, target):
    t = schedule.time(LEVELS)
    x, target = schedule.diffuse(CLEAN, NOISE, t), target(t[:, None])
    torch.testing.assert_close(from_clean(kind, schedule, CLEAN, x, t), target)
    torch.testing.assert_close(to_clean(kind, schedule, target, x, t), CLEAN)
    model = ss.NetworkDenoiser(lambda x, u, condition: torch.ones_like(x), (2,), schedule, kind)
    torch.testing.assert_close(
        denoising_loss(model, CLEAN, NOISE, t, None, kind), (1 - target).square().mean(1)
    )


def test_min_snr_weight():
    torch.testing.assert_close(loss_weight("min-snr", VP(), VP().time(LEVELS)), (LEVELS**-2).clamp(max=5))


@schedules
def test_time_distributions(schedule):
    quantile = Randomness.of(0, torch.arange(50_000)).uniform()
    log_level = schedule.level(training_times(schedule, quantile, Times(mean=-0.5, std=1.2))).log()
    assert (log_level.mean().item(), log_level.std().item()) == pytest.approx((-0.5, 1.2), abs=0.02)
    t = training_times(schedule, quantile, Times(distribution="uniform", min_level=0.1))
    assert schedule.level(t.min()) >= 0.0999
    assert t.mean().item() == pytest.approx((t.min().item() + schedule.t_max) / 2, rel=0.01)


def test_random_streams_are_normal_and_independent():
    streams = Randomness.of(0, torch.arange(1000))
    z = streams.normal((301,))
    moments = [(z**k).mean().item() for k in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.05)
    others = [
        z.roll(1, 0),
        z.roll(1, 1),
        Randomness.of(1, torch.arange(1000)).normal((301,)),
        streams.fork("a").normal((301,)),
        streams.fork(0).normal((301,)),
    ]
    assert all((z * other).mean().abs() < 4 / math.sqrt(z.numel()) for other in others)
    assert not torch.equal(streams.fork(1, 2).keys, streams.fork(2, 1).keys)


def test_dropping_marks_whole_rows():
    dropped = drop({"label": torch.tensor([3, 4]), "text": torch.ones(2, 3, 2)}, torch.tensor([True, False]))
    assert dropped["label"].tolist() == [-1, 4]
    assert dropped["text"][0].isnan().all() and (dropped["text"][1] == 1).all()
