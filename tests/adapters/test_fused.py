"""The faster forms of diffusers' blocks, against the stock blocks in float64."""

import copy

import diffusers
import pytest
import torch

from scoresteer.adapters import Adapted, ControlNet, LoRA, Residual
from scoresteer.diffusion.schedules import Discrete
from scoresteer.networks import fused, winograd
from scoresteer.networks.pretrained.pipeline import UNetDenoiser
from scoresteer.optim.sharding import arrange
from scoresteer.settings.training import Execution
from tests.adapters.helpers import disturb, inputs

ADAPTERS = {
    "lora": LoRA,
    "lora on convolutions": lambda base: LoRA(base, targets="conv,down_blocks.*.conv2,conv_shortcut"),
    "lora on some projections": lambda base: LoRA(base, targets="to_q,to_v", rank=2, alpha=5),
    "adapter": Residual,
    "controlnet": ControlNet,
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """So that a small network takes the fast paths, in uneven chunks."""
    for name, value in {"CHANNELS": range(8, 99), "FEWEST_TILES": 1, "PIXELS": 300}.items():
        monkeypatch.setattr(winograd, name, value)


def pair():
    """In the last level, one group of channels straddles the skip, and tiles overhang the image."""
    torch.manual_seed(0)
    stock = diffusers.UNet2DModel(
        sample_size=(10, 12),
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=None,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    )
    disturb(stock.parameters())
    fast, schedule = fused.fuse(winograd.accelerate(copy.deepcopy(stock))), Discrete((0.1,) * 50)
    assert sum("Fused" in kind.__name__ for kind in {type(block) for block in fast.modules()}) == 4
    return [
        UNetDenoiser(network, schedule, "noise").requires_grad_(False).eval() for network in (fast, stock)
    ]


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "weights") for name in ADAPTERS), ("lora", "x too"), ("lora", "checkpointed")]
)
def test_outputs_and_gradients_are_stock(name, mode):
    results = []
    for base, dtype in zip(pair(), (torch.float32, torch.float64), strict=True):
        torch.manual_seed(0)
        disturb((adapter := ADAPTERS[name](base)).weights())
        model, (x, t) = Adapted(base, adapter).to(dtype), inputs(base, (0.3, 2.0, 12.0, 1.0))
        arrange(model, Execution(checkpoint_activations=mode == "checkpointed"), x.device, None)
        x = x.to(dtype).requires_grad_(mode == "x too")
        clean = model(x, t, {"control": x.detach().tanh()} if name == "controlnet" else None)
        gradients = torch.autograd.grad(
            clean.square().mean(), [*adapter.weights(), x][: None if x.requires_grad else -1]
        )
        results.append([clean, torch.cat([g.flatten() for g in gradients])])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_text_conditioned_unet_is_stock():
    torch.manual_seed(0)
    stock = diffusers.UNet2DConditionModel(
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
    )
    fast = fused.fuse(winograd.accelerate(copy.deepcopy(stock.requires_grad_(False).eval())))
    assert isinstance(fast.up_blocks[1], fused.FusedUpBlock2D)
    x, text = torch.randn(3, 4, 8, 10), torch.randn(3, 5, 8, requires_grad=True)
    outputs = [network(x, 7, text).sample for network in (fast, stock)]
    results = ((y, torch.autograd.grad(y.square().mean(), text)) for y in outputs)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_less_is_saved_for_the_backward_pass():
    sizes = []
    for base in pair():
        (x, t), saved = inputs(base), {}

        def note(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            base(x.requires_grad_(), t)
        sizes.append(sum(tensor.numel() for tensor in saved.values()))
    assert sizes[0] < 0.6 * sizes[1]
