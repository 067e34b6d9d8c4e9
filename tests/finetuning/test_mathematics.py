"""Paths and the three objectives, against Gaussians."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import scoresteer as ss
from scoresteer.adapters import Adapted, Full, LoRA
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.schedules import SCHEDULES
from scoresteer.diffusion.solvers import transition
from scoresteer.lightning_modules.ddpo import advantages, log_ratio
from scoresteer.lightning_modules.finetuning import Visit
from scoresteer.records.reward_checks import Check
from scoresteer.steering.paths import divergence, precisions, pull_back, roll_out
from tests.support import own_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:Found .* in eval mode", "ignore:Total length of", "ignore:Be aware that"
)
METHODS = [ss.DDPO, ss.DRaFT, ss.AdjointMatching]
STREAMS = Randomness.of(0, torch.arange(4))


class Normal(ss.Denoiser):
    """N(mean + centre * label, 1) in one dimension, with a mean to learn."""

    def __init__(self, mean=0.0, schedule=SCHEDULES["flow"], classes=(), centre=0.0):
        super().__init__(schedule, [1], classes)
        self.mean, self.centre, self.calls = nn.Parameter(torch.tensor(mean)), centre, 0

    def forward(self, x, t, condition=None):
        self.calls += 1
        alpha, sigma = self.schedule.at(t, x)
        mean = self.mean + (0 if condition is None else self.centre * condition[:, None])
        return mean + alpha / (alpha**2 + sigma**2) * (x - alpha * mean)


def fit(module, steps, batch_size=16, words=(), resume=None, **options):
    trainer = own_trainer(max_steps=steps, **options)
    trainer.fit(module, ss.Prompts(list(words), batch_size), ckpt_path=resume)
    return module


def tuner(method, reward=lambda x: x[:, 0], model=None, lr=0.1, **finetuning):
    optimizer = {"name": "adamw", "lr": lr, "decay": 1.0, "betas": (0.5, 0.99), "clip": 0}
    return method(model or Normal(), reward, finetuning={"steps": 4} | finetuning, optimizer=optimizer)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_kl_of_paths_tends_to_that_of_the_laws(schedule):
    paths = roll_out(Normal(2.0, schedule), None, 200, STREAMS)
    assert divergence(paths, Normal(0.0, schedule)).tolist() == pytest.approx([2.0**2 / 2] * 4, rel=0.03)


def test_the_ratio_is_that_of_two_gaussian_steps():
    then, now, steps = Normal(0.0), Normal(0.7), torch.tensor([[0, 1, 2, 3]])
    paths = roll_out(then, None, 5, STREAMS)
    found = log_ratio(paths, Visit(steps, paths.evaluate(now, steps), None, None, 1))
    for k in range(4):
        x, (t, s) = paths.states[k], paths.times[k : k + 2]
        new, old = (
            torch.distributions.Normal(*transition(m.schedule, x, m(x, t), t, s)) for m in (now, then)
        )
        expected = (new.log_prob(paths.states[k + 1]) - old.log_prob(paths.states[k + 1]))[k, 0]
        torch.testing.assert_close(found[0, k], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_adjoint_of_a_linear_reward_is_the_exact_change(schedule):
    base, tilted = Normal(0.0, schedule), Normal(3.0, schedule)  # by exp(3 x)
    paths = roll_out(tilted, None, 12, STREAMS)
    exact = torch.stack([tilted(x, t) - base(x, t) for x, t in zip(paths.states, paths.times, strict=False)])
    torch.testing.assert_close(pull_back(paths, base, torch.full((4, 1), 3.0)), exact, rtol=0.01, atol=0)


@pytest.mark.parametrize("last", [1, 3, 8])
def test_the_gradient_passes_the_last_steps_alone_which_run_again(last):
    paths = roll_out(model := Normal(), None, 8, STREAMS, last)
    paths.samples.mean().backward()
    level = model.schedule.level(paths.times[-1 - last]).item()
    assert model.mean.grad.item() == pytest.approx(level**2 / (1 + level**2), rel=1e-4)
    assert model.calls == 8 + last - 1


def test_advantages_are_within_each_condition():
    rewards, labels = torch.tensor([1.0, 2.0, 6.0, 100.0, 104.0, 7.0]), torch.tensor([0, 0, 0, 1, 1, 2])
    found, deviations = advantages(rewards[2:], rewards, labels[2:, None] == labels, torch.tensor(2.0))
    assert found.tolist() == pytest.approx([6 - 1.5, -4, 4, 0])
    assert deviations.square().tolist() == pytest.approx([(14 + 4) / 3, (8 + 4) / 2, (8 + 4) / 2, 4])


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_its_optimum(method):
    """The tilt of N(c, 1) by exp(x / 0.5) is N(c + 2, 1). DDPO and DRaFT pay the paths' own KL."""
    module = tuner(
        method, model=Normal(classes="ab", centre=50.0), lr=0.25, temperature=0.5, steps=6, visits=3
    )
    times = module.model.schedule.times(6)
    gain = 1 / (1 + module.model.schedule.level(times[:-1]) ** -2)  # dD / dmean
    costs = precisions(module.model.schedule, times) * gain**2
    reach = {ss.DDPO: 1 - gain[-1], ss.DRaFT: gain[1], ss.AdjointMatching: costs.sum()}[method]
    fit(module, 40, 256, words="ab")
    assert module.model.mean.item() == pytest.approx(float(2 * reach / costs.sum()), rel=0.06)
    assert module.deviation < 1.1  # the classes' distance is no part of it


@pytest.mark.parametrize("method", METHODS)
def test_the_size_of_the_reward_changes_nothing(method):
    rewards = [lambda x: x[:, 0], lambda x: 1e9 * x[:, 0] + 5e9, lambda x: 1e-9 * x[:, 0]]
    first, *others = (fit(tuner(method, reward), 3, 64).model.mean.item() for reward in rewards)
    assert first > 0.1 and others == pytest.approx([first] * 2, rel=1e-3)


def test_the_budget_holds_a_reward_that_has_no_tilt():
    """exp((x + 3)^2 / lambda) p(x) has no finite integral at the default lambda."""

    def kl(**settings):
        module = fit(tuner(ss.DRaFT, lambda x: (x[:, 0] + 3) ** 2, lr=2.0, **settings), 25, 64)
        return divergence(roll_out(module.model, None, 4, STREAMS), Normal()).mean()

    assert 10 < kl() < 40 and kl(temperature=0) > 200


def test_ddpo_stops_pulling_past_the_clip():
    def step(**ddpo):
        optimizer = {"name": "adamw", "lr": 0.5, "warmup": 0, "decay": 0, "betas": (0.0, 0.99), "clip": 0}
        module = ss.DDPO(
            Normal(), lambda x: x[:, 0], ddpo, finetuning={"temperature": 0}, optimizer=optimizer
        )
        return fit(module, 1, 512)

    once, clipped, free = step(updates=1), step(updates=6, clip=0.05), step(updates=6, clip=100)
    assert once.latest["train/clipped"] == 0 and clipped.latest["train/clipped"] > 0.3
    assert once.model.mean.item() == pytest.approx(0.5)
    assert clipped.model.mean < 0.6 * free.model.mean and free.global_step == 1


def test_ddpo_replays_every_accumulated_batch():
    drawn = []
    module = tuner(ss.DDPO, lambda x: drawn.append(len(x)) or x[:, 0])
    visited, visit = [], module.visit
    module.visit = lambda paths, *others, **keys: visited.append(paths) or visit(paths, *others, **keys)
    module.deviation.fill_(1.0)
    fit(module, 1, 16, accumulate_grad_batches=2)
    assert drawn == [8, 8] and [paths is visited[0] for paths in visited] == [True, False] * 3


def test_lightnings_own_checkpoint_resumes_exactly(tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    models = (Normal(classes="abc", centre=1.0) for _ in range(2))
    whole, resumed = (tuner(ss.DDPO, lambda x: x[:, 0] ** 2, model) for model in models)
    fit(whole, 4, words="abc", callbacks=[saving], enable_checkpointing=True)
    fit(resumed, 4, words="abc", resume=tmp_path / "step=2.ckpt")
    assert resumed.model.mean == whole.model.mean != 0 and resumed.deviation == whole.deviation


class Network(nn.Sequential):
    def forward(self, x, u, condition):
        return super().forward(x)


@pytest.mark.parametrize("adapter", [LoRA, Full, None])
@pytest.mark.parametrize("method", METHODS)
def test_mixed_precision_trains_every_weight_and_spares_the_base(method, adapter):
    torch.manual_seed(0)
    base = ss.NetworkDenoiser(Network(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 2)), [2])
    before, model = ss.sample(base.eval(), 4), Adapted(base, adapter(base)) if adapter else base.train()
    first = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad}
    module = fit(tuner(method, model=model, lr=0.01, steps=3), 2, 64, precision="bf16-mixed")
    assert not any(torch.equal(p, model.get_parameter(name)) for name, p in first.items())
    with module.base(model) as kept:
        torch.testing.assert_close(ss.sample(kept, 4), before)


@pytest.mark.parametrize(
    ("method", "reward", "settings", "message"),
    [
        (ss.DRaFT, lambda x: x[:, 0] > 0, {}, "no gradient. Use ddpo"),
        (ss.AdjointMatching, lambda x: x.numpy()[:, 0], {}, "no gradient. Use ddpo"),
        (ss.DDPO, lambda x: [1] * len(x), {}, "same for every sample"),
        (ss.DDPO, lambda x: x[:, 0].log(), {}, "returned NaN"),
        (ss.DDPO, lambda x: x[:, 0].clamp(min=0).log(), {}, "returned infinity"),
        (ss.DDPO, ss.steering.Event(lambda x: x[:, 0]), {}, "is an event"),
        (ss.DDPO, lambda x, label: x[:, 0], {}, "Name one in finetuning.label"),
        (ss.DDPO, lambda x: x[:, 0], {"label": "a"}, "takes no label"),
        (ss.DDPO, lambda x: x[:, 0], {"scale": 2}, "needs a conditional model"),
        (ss.DDPO, lambda x: x[:, 0], {"model": Normal().requires_grad_(False)}, "is frozen"),
    ],
)
def test_refusals(method, reward, settings, message):
    with pytest.raises(ss.UserError, match=message):
        fit(tuner(method, reward, **settings), 1, 64)


def test_the_watch_leaves_the_base_of_a_plain_model_as_it_was(tiny_shards, tmp_path):
    data = ss.ShardDataModule(tiny_shards, batch_size=64, conditions=[])
    model = ss.NetworkDenoiser(Network(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), data.info.shape)
    module = tuner(ss.DRaFT, lambda x: x[:, 0].mean((1, 2)), model, steps=2)
    watch = ss.RewardWatch(tmp_path, features="classifier", n=12, steps=2)
    pl.Trainer(max_steps=2, barebones=True, accelerator="cpu", callbacks=[watch]).fit(module, data)
    before, after = Check.all_in(tmp_path)
    assert after.gain(before) > 1 and module.copies[0].network[1].num_batches_tracked == 0


def test_one_label_aims_the_reward_of_an_unconditional_model():
    reward = ss.steering.Reward(lambda x, label: (2 * label - 1) * x[:, 0], ["down", "up"])
    down, up = (fit(tuner(ss.DRaFT, reward, label=label), 2, 64).model.mean for label in reward.classes)
    assert down < 0 < up
