"""Reading a block's output, on each kind of backbone and in each way of running it."""

import functools

import pytest
import torch
from torch import nn

import scoresteer as ss
from scoresteer.networks.model import Model
from scoresteer.optim.sharding import arrange
from scoresteer.settings.model import Architecture, Signature
from scoresteer.settings.training import Execution
from tests.adapters.conftest import ddpm, dit, stable


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.ModuleList([nn.Linear(1, 1)])
        self.layers = nn.ModuleList([nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)])

    def forward(self, x, u, condition):
        for layer in self.layers:
            x = layer(x)
            x += 1  # in place, which must not reach what was recorded
        return x


def own():
    return ss.NetworkDenoiser(Blocks(), (2,))


def built_in(**architecture):
    torch.manual_seed(0)
    signature = Signature(shape=(3, 8, 12), classes=("a", "b"), conditions=("label",))
    return Model(Architecture(**architecture), signature)


def transformer():
    return built_in(transformer={"width": 32, "depth": 3, "heads": 2, "patch": 4})


def unet():
    return built_in(backbone="unet", unet={"widths": [8, 16], "blocks": 1, "attention": [1]})


def read(hidden, model):
    """Return the recording of one call on two samples, and that call's output."""
    x = torch.randn(2, *model.shape, generator=torch.Generator().manual_seed(1))
    label = torch.tensor([0, 1]) if "label" in model.conditions else None
    with hidden.record(model) as recording:
        output = model(x, torch.full((2,), model.schedule.t_max / 3), label)
    return recording, output


def with_gradients(model):
    return {name for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("make", "block", "name", "shape", "tokens"),
    [
        (transformer, 1, "blocks.1", (6, 32), (6, 32)),
        (transformer, "blocks.0", "blocks.0", (6, 32), (6, 32)),
        (unet, 2, "middle.0", (16, 4, 6), (24, 16)),  # by the order of running, not of registration
        (unet, -1, "up.1.1", (8, 8, 12), (96, 8)),
        (own, 0, "layers.0", (5,), (1, 5)),
    ],
)
def test_the_width_is_known_at_once_and_gradients_reach_the_block(make, block, name, shape, tokens):
    model = make()
    hidden = ss.HiddenState(model, block)
    assert (hidden.name, hidden.shape, hidden.width) == (name, shape, tokens[1])
    recording, _ = read(hidden, model)
    assert recording.tokens.shape == (2, *tokens)
    recording.tokens.square().sum().backward()
    assert any(key.startswith(f"network.{name}.") for key in with_gradients(model))
    assert not any("head" in key or "layers.2" in key for key in with_gradients(model))


def test_it_is_the_blocks_own_output_and_leaves_the_model_as_it_was():
    model = own()
    hidden = ss.HiddenState(model, 0)
    assert model.training and model.network.layers[1].num_batches_tracked == 0
    x = torch.randn(4, 2)
    with hidden.record(model) as recording:
        model.network(x, None, None)
    model.network(x, None, None)
    torch.testing.assert_close(recording.outputs, [model.network.layers[0](x)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pipeline", "kind", "block", "width"),
    [
        (functools.partial(ddpm, num_class_embeds=2), "LoRA", "down_blocks.1", 16),
        (dit, "LoRA", -1, 16),
        (stable, "LoRA", "mid_block.attentions.0", 16),
        (ddpm, "Full", 0, 8),
    ],
)
def test_an_adapted_diffusers_base(tmp_path, pipeline, kind, block, width):
    pipeline().save_pretrained(tmp_path)
    base = ss.load(tmp_path)
    model = ss.adapters.Adapted(base, getattr(ss.adapters, kind)(base))
    hidden = ss.HiddenState(model, block)
    module = ss.Adaptation(model)
    module.ema.start()
    recording, _ = read(hidden, model)
    assert hidden.width == recording.tokens.shape[2] == width and "parametrizations" not in hidden.name
    recording.tokens.square().sum().backward()
    assert any(p.grad is not None and p.grad.any() for p in model.parameters())
    assert read(hidden, module.averaged())[0].tokens.shape == recording.tokens.shape


@pytest.mark.parametrize(("compiled", "checkpointed"), [(True, False), (False, True), (True, True)])
def test_compiled_and_checkpointed_blocks_give_the_same(compiled, checkpointed, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()

    def results(model):
        hidden = ss.HiddenState(transformer(), 1)
        model.zero_grad()
        recording, output = read(hidden, model)
        (recording.tokens.square().mean() + output.square().mean()).backward()
        return recording.outputs, [p.grad for p in model.parameters()]

    model = transformer()
    arrange(model, Execution(compile=compiled, checkpoint_activations=checkpointed), model.device, None)
    model(torch.zeros(2, *model.shape), torch.full((2,), 0.5), torch.tensor([0, 1]))
    graphs_without_recording = len(graphs)
    for _ in range(2):
        torch.testing.assert_close(results(model), results(transformer()))
    assert len(graphs) == graphs_without_recording
    assert graphs or checkpointed


@pytest.mark.parametrize(
    ("block", "message"), [(3, "from 0 to 2"), (-4, "from 0 to 2"), ("block.1", "Did you mean 'blocks.1'")]
)
def test_a_block_that_is_not_there(block, message):
    with pytest.raises(ss.UserError, match=message):
        ss.HiddenState(transformer(), block)


def test_a_network_without_blocks_and_a_recording_without_a_call(mixture):
    with pytest.raises(ss.UserError, match=r"nn\.ModuleList"):
        ss.HiddenState(mixture(), 0)
    model = own()
    with ss.HiddenState(model, 0).record(model) as recording, pytest.raises(ss.UserError, match="not run"):
        _ = recording.tokens
