"""A model with adapters is steered as any other model is."""

import torch

import scoresteer as ss
from scoresteer.adapters import Adapted, LoRA


def colour(x, label):
    return x.mean((2, 3))[range(len(x)), label]


def test_the_guides_label_is_kept_from_an_adapted_model_unless_it_is_under_cfg(tiny_run):
    base = ss.load(tiny_run.path, device="cpu")
    adapted = Adapted(base, LoRA(base))  # a new LoRA changes nothing

    def steered(model):
        return ss.sample(ss.steering.RewardGuidance(model, colour), 3, [0, 1, 2], steps=3)

    torch.testing.assert_close(steered(adapted), steered(base))
    torch.testing.assert_close(steered(ss.steering.CFG(adapted, 1)), steered(ss.steering.CFG(base, 1)))
    assert not torch.allclose(steered(ss.steering.CFG(base, 1)), steered(base), atol=1e-3)
