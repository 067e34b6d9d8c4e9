import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import scoresteer as ss
from scoresteer.diffusion import Randomness
from scoresteer.networks.layers import Fused
from scoresteer.networks.weights import trained_state
from scoresteer.optim.ema import EMA, exponent
from scoresteer.optim.muon import Muon, hidden_matrices, orthogonalise
from scoresteer.optim.schedule import learning_rate
from scoresteer.settings.training import Optimizer
from tests.support import own_trainer


class MLP(nn.Module):
    def __init__(self, **conditions):
        super().__init__()
        self.embedding, self.stem = ss.networks.Embedding(64, **conditions), nn.Linear(2, 64)
        self.body = nn.Sequential(
            nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def forward(self, x, u, condition):
        return self.body(self.stem(x) + self.embedding(u, condition))


def batches(*tensors, size):
    return DataLoader(list(zip(*(tensor.split(size) for tensor in tensors), strict=True)), batch_size=None)


def test_dropout_teaches_one_network_both_scores(mixture):
    toy = mixture()
    torch.manual_seed(0)
    model = ss.NetworkDenoiser(MLP(label=3), (2,))
    module = ss.ConditionalDSM(model, loss={"condition_dropout": 0.3}, optimizer={"lr": 1e-2, "decay": 0.9})
    own_trainer(max_epochs=1).fit(module, batches(*toy.draw(512 * 800), size=512))

    learned, (clean, labels) = module.averaged(), toy.draw(2000, seed=1)
    # At low noise the unconditional score jumps between modes, which a small network rounds off.
    for t, tolerance in zip(torch.tensor([0.35, 0.5, 0.7]), [0.15, 0.08, 0.05], strict=True):
        x = toy.schedule.diffuse(clean, torch.randn_like(clean), t)
        exact = {name: toy.predict("score", x, t, y) for name, y in [("conditional", labels), ("null", None)]}
        for name, y in [("conditional", labels), ("null", None)]:
            error = (learned.predict("score", x, t, y) - exact[name]).norm()
            print(f"t={t:.2f}, {name}: relative error {error / exact[name].norm():.3f}")
            assert error < tolerance * exact[name].norm()
            if t >= 0.5:  # below that, x gives its class away and the two exact scores nearly coincide
                assert error < 0.2 * (exact["conditional"] - exact["null"]).norm()


def test_one_dropout_draw_per_sample():
    module = ss.ConditionalDSM(ss.NetworkDenoiser(MLP(), (2,)), loss={"condition_dropout": 0.2})
    draw, label = Randomness.of(0, torch.arange(20_000)).uniform(), torch.zeros(20_000).long()
    assert (module.dropout(label, draw) < 0).float().mean() == pytest.approx(0.2, abs=0.01)
    both = module.dropout({"label": label, "vector": torch.zeros(20_000, 2)}, draw)
    pattern = 2 * (both["label"] < 0) + both["vector"][:, 0].isnan()
    assert (pattern.bincount() / 20_000).tolist() == pytest.approx([0.64, 0.08, 0.08, 0.2], abs=0.01)


def test_own_trainer_resumes_the_average_and_validates_on_fixed_noise(mixture, tmp_path):
    def fit(steps, checkpoint=None):
        torch.manual_seed(0)
        module = ss.ConditionalDSM(
            ss.NetworkDenoiser(MLP(label=3), (2,)), optimizer={"decay": 0, "warmup": 0}
        )
        trainer = own_trainer(max_steps=steps, gradient_clip_val=0.1)
        trainer.fit(module, batches(*mixture().draw(16), size=16), ckpt_path=checkpoint)
        return module, trainer

    fit(4)[1].save_checkpoint(tmp_path / "half.ckpt")
    (resumed, _), (whole, trainer) = fit(8, tmp_path / "half.ckpt"), fit(8)
    torch.testing.assert_close(resumed.averaged().state_dict(), whole.averaged().state_dict(), atol=0, rtol=0)
    losses = []
    for size in (8, 20):
        trainer.validate(whole, DataLoader(TensorDataset(*mixture().draw(20)), size), verbose=False)
        losses.append(trainer.callback_metrics["val/loss"])
    torch.testing.assert_close(*losses)


def test_average_is_the_power_profile():
    """After t steps, the weight of step k is (k / t)^(gamma + 1) - ((k - 1) / t)^(gamma + 1)."""
    assert exponent(0.05) == pytest.approx(16.97, abs=0.01)  # the value in Karras et al. (2024)
    layer, values = nn.Linear(1, 1, bias=False), torch.linspace(-3, 3, 40).sin()
    average = EMA(layer, 0.1)
    average.start()
    for step, value in enumerate(values, 1):
        layer.weight.data.fill_(value)
        average.update(step)
    profile = (torch.arange(41) / 40).pow(exponent(0.1) + 1).diff()
    assert average.model().weight.item() == pytest.approx((profile @ values).item(), abs=1e-6)
    assert layer.weight.item() == values[-1]


def test_frozen_parts_are_shared_and_not_stored():
    model = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False), nn.BatchNorm1d(2))
    assert {name[0] for name in trained_state(model)} == {"1"} and "1.running_mean" in trained_state(model)
    average = EMA(model, 0.05)
    model(torch.randn(5, 2) + 3)
    assert average.model()[0].weight is model[0].weight
    torch.testing.assert_close(average.model()[1].running_mean, model[1].running_mean)


def test_learning_rate_rises_holds_and_falls():
    settings = Optimizer(lr=2, warmup=0.1, decay=0.5)
    assert [learning_rate(p, settings) for p in (0.05, 0.1, 0.5, 0.75, 1)] == pytest.approx([1, 2, 2, 1, 0])


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalise_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0))
        * torch.tensor([1e-3, 1, 50])[:, None, None]
    )
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    middle = u.mT @ orthogonalise(matrices).float() @ vh.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() <= values.max() < 1.2 and (middle - values.diag_embed()).abs().max() < 0.05


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_optimiser_follows_torchs(name):
    """A fused matrix moves as its parts would alone. torch's Muon works in bfloat16, hence the tolerance."""
    torch.manual_seed(0)
    model = nn.Sequential(Fused(48, 32, 2))
    assert hidden_matrices(model) == {model[0].weight: 2}
    start = copy.deepcopy(model[0])
    parts, bias = (
        [nn.Parameter(part.clone()) for part in start.weight.detach().chunk(2)],
        nn.Parameter(start.bias.clone()),
    )
    shared = {"lr": 0.01, "weight_decay": 0.5}
    matrices = (
        torch.optim.Muon(parts, momentum=0.9, adjust_lr_fn="match_rms_adamw", **shared)
        if name == "muon"
        else torch.optim.AdamW(parts, betas=(0.9, 0.99), **shared)
    )
    theirs = [matrices, torch.optim.AdamW([bias], 0.01, (0.9, 0.99), weight_decay=0)]
    ours = Muon(model, Optimizer(name=name, **shared))
    for _ in range(3):
        model[0].weight.grad, model[0].bias.grad = torch.randn(64, 48), torch.randn(64)
        (parts[0].grad, parts[1].grad), bias.grad = (
            model[0].weight.grad.clone().chunk(2),
            model[0].bias.grad.clone(),
        )
        for optimizer in (ours, *theirs):
            optimizer.step()
    assert (model[0].weight - torch.cat(parts)).norm() < 0.03 * (torch.cat(parts) - start.weight).norm()
    torch.testing.assert_close(model[0].bias, bias)
