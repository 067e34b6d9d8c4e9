import copy

import pytest
import torch
from torch import nn

from scoresteer.networks.winograd import accelerate


@pytest.mark.parametrize("shape", [(8, 8, 8), (3, 13, 22), (3, 64, 64)])
def test_outputs_and_gradients_are_the_plain_convolutions(shape):
    torch.manual_seed(0)
    exact = nn.Conv2d(64, 72, 3, padding=1).requires_grad_(False)
    fast, x = accelerate(copy.deepcopy(exact)), torch.randn(shape[0], 64, *shape[1:], requires_grad=True)
    found, expected = fast(x), exact.double()(x.double()).float()
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=0)
    direction = torch.randn_like(found)
    gradients = (torch.autograd.grad(y, x, direction) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=0)


def test_a_frozen_layer_saves_no_activation_and_a_trainable_one_learns():
    layer, x, saved = accelerate(nn.Conv2d(64, 64, 3, padding=1)), torch.randn(8, 64, 8, 8), []
    layer(x).sum().backward()
    assert layer.weight.grad.any()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer.requires_grad_(False)(x.requires_grad_())
    assert not saved
