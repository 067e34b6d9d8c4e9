import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import scoresteer as ss
from scoresteer.callbacks.utilisation import flops_per_sample, utilisation
from scoresteer.networks.layers import SelfAttention
from scoresteer.networks.transformer import Transformer
from scoresteer.optim.memory import PeakMemory
from scoresteer.records.run import Run
from tests.support import assert_identical, own_trainer, train


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = SelfAttention(16, heads=2)

    def forward(self, x, u, condition):
        return self.attention(x)


def test_an_adapters_frozen_weights_cost_no_gradient():
    base = ss.NetworkDenoiser(Attention(), shape=(5, 16))
    modules = [ss.ConditionalDSM(copy.deepcopy(base))]
    modules += [ss.Adaptation(ss.adapters.Adapted(base, ss.adapters.LoRA(base, rank=1)))]
    for module in modules:
        module.ema.start()
    whole, adapted = (flops_per_sample(module, torch.randn(2, 5, 16)) for module in modules)
    assert whole / 3 < adapted < whole


def test_flops_are_those_of_the_products():
    """Each product is made once forward and twice backward, except that the input needs no gradient."""
    module = ss.ConditionalDSM(ss.NetworkDenoiser(Attention(), shape=(5, 16)))
    module.ema.start()
    linear, mixing = 2 * 5 * 16 * 16, 2 * 2 * 5 * 5 * 16
    with sdpa_kernel(SDPBackend.MATH):  # torch counts a GPU's fused attention, but not a CPU's
        assert flops_per_sample(module, torch.randn(7, 5, 16)) == 2 * 3 * linear + 3 * linear + 3 * mixing
    assert all(p.grad is None for p in module.parameters())


@pytest.mark.parametrize(("chip", "peak"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756)])
def test_utilisation_is_the_share_of_the_chips_peak(chip, peak):
    assert utilisation(chip, 400e12) == {"speed/tflops": 400, "speed/mfu": 400 / peak}
    assert utilisation("Another chip", 400e12) == {"speed/tflops": 400}


def test_a_known_chip_gets_it_logged_and_trains_the_same(tiny_shards, tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr("scoresteer.callbacks.monitor.chip", lambda device: "NVIDIA A100-SXM4-80GB")
    train(tiny_shards, tmp_path / "run")
    rows = [row for row in Run(tmp_path / "run").history() if "speed/mfu" in row]
    assert len(rows) == 6 and all(row["speed/mfu"] == row["speed/tflops"] / 312 > 0 for row in rows)
    assert_identical(Run(tmp_path / "run"), tiny_run)


def test_counting_takes_the_memory_of_a_few_layers_and_not_of_the_model():
    network = Transformer((1, 2, 2), width=256, depth=16, heads=2, patch=2)
    module = ss.ConditionalDSM(ss.NetworkDenoiser(network, (1, 2, 2)))
    module.trainer = own_trainer(precision="bf16-mixed")
    with PeakMemory() as memory:
        assert flops_per_sample(module, torch.randn(2, 1, 2, 2)) > 0
    assert 0 < memory.peak < sum(p.nbytes for p in network.parameters()) / 8
