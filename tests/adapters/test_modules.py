"""Each adapter on each backbone."""

import copy
import inspect
from functools import partial

import pytest
import torch
from diffusers import UNet2DModel

import scoresteer as ss
from scoresteer.adapters import Adapted, ControlNet, Full, IPAdapter, LoRA, Residual, controls
from scoresteer.adapters.anatomy import pixel_shape
from scoresteer.diffusion.conditions import drop
from scoresteer.diffusion.denoiser import NetworkDenoiser
from scoresteer.diffusion.schedules import Discrete
from scoresteer.networks import Model
from scoresteer.networks.pretrained.unet2d import UNet2D
from scoresteer.networks.unet import ResidualBlock
from scoresteer.optim.sharding import arrange, blocks
from scoresteer.settings import adaptation
from scoresteer.settings.model import Architecture, Signature
from scoresteer.settings.training import Execution
from tests.adapters.helpers import TASKS, disturb, inputs

CPU = torch.device("cpu")


def own(backbone):
    """Of a size that neither patches nor levels divide."""
    torch.manual_seed(0)
    sizes = {"transformer": {"width": 16, "depth": 4, "heads": 2}, "unet": {"widths": [8, 16], "blocks": 1}}
    signature = Signature(shape=(1, 7, 9), classes=("old", "shared"), conditions=("label",))
    model = Model(Architecture(backbone=backbone, **sizes), signature)
    disturb(model.parameters())
    return model.eval()


@pytest.fixture(scope="module", params=["transformer", "unet", "ddpm", "dit", "sd1"])
def base(request, pipelines):
    name = request.param
    return own(name) if name in ("transformer", "unet") else ss.load(pipelines / name, device="cpu")


def make(task, base, clip):
    """An adapter, and a condition of three rows for it."""
    torch.manual_seed(0)
    pixels, given = torch.rand(3, *pixel_shape(base)) * 2 - 1, {"vector": torch.randn(3, 5)}
    if task == "controlnet":
        return ControlNet(base), {"control": pixels}
    if task == "ip-adapter":
        return IPAdapter(base, encoder=clip), {"prompt_image": pixels}
    kind = LoRA if task == "lora" else partial(Residual, gains=True)
    return kind(base, ["new", "newer"], vector=5), given | {"label": torch.tensor([0, 1, -1])}


@pytest.mark.parametrize("task", TASKS)
def test_an_adapter_starts_as_the_base_and_is_the_base_at_strength_zero(task, base, clip):
    (x, t), (adapter, condition) = inputs(base), make(task, base, clip)
    expected, model = base(x, t), Adapted(base, adapter).train()
    torch.testing.assert_close(model(x, t, condition), expected, atol=1e-4, rtol=0)

    disturb(adapter.weights(), 0.02)
    changed = model(x, t, condition)
    assert not torch.allclose(changed, expected, atol=1e-4)
    with model.at(0):
        torch.testing.assert_close(model(x, t, condition), expected, atol=1e-4, rtol=0)
    assert torch.equal(base(x, t), expected)

    changed.square().sum().backward()  # DDP needs a gradient for every trainable weight
    assert {p for p in model.parameters() if p.grad is not None} == set(adapter.weights())

    twin = copy.deepcopy(model)
    adapter.strength = 0.0
    torch.testing.assert_close(twin(x, t, condition), changed)
    null = twin(x, t, drop(condition, torch.tensor([True, False, False])))
    torch.testing.assert_close(null, torch.cat([twin(x, t)[:1], changed[1:]]), atol=1e-3, rtol=1e-4)
    assert not torch.equal(null[0], changed[0])


@pytest.mark.parametrize("task", TASKS)
def test_checkpointed_blocks_recompute_with_their_own_call(task, clip):
    base, gradients = own("transformer"), []
    for checkpointed in (False, True):
        (x, t), (adapter, condition) = inputs(base), make(task, base, clip)
        disturb(adapter.weights(), 0.02)
        model = Adapted(base, adapter)
        arrange(model, Execution(checkpoint_activations=checkpointed), CPU, None)
        loss = model(x, t, condition).square().sum()
        with model.at(0.5):
            loss += model(x, t.flip(0), condition).sum()
        with model.at(0), torch.no_grad():
            model(x, t)
        gradients.append(torch.autograd.grad(loss, adapter.weights()))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("task", TASKS)
def test_compiled_blocks_and_bfloat16(task, clip):
    base = own("transformer")
    (x, t), (adapter, condition) = inputs(base), make(task, base, clip)
    disturb(adapter.weights(), 0.02)
    model = Adapted(base, adapter)
    expected = model(x, t, condition)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x, t, condition)
    torch.testing.assert_close(rough, expected, atol=0.1, rtol=0)
    assert all(g.isfinite().all() for g in torch.autograd.grad(rough.sum(), adapter.weights()))
    torch.compiler.reset()
    for block in blocks(model):
        block.compile(backend="eager", dynamic=False)
    found = model(x, t, condition)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), adapter.weights()) for y in (found, expected)))


def test_stacked_loras_add_their_scaled_updates_to_the_weights():
    base = own("unet")
    loras = LoRA(base, rank=4, alpha=12, targets="conv_*,qkv"), LoRA(base, rank=2, targets="qkv,skip,head")
    merged, (x, t) = copy.deepcopy(base), inputs(base)
    for lora, strength, ratio in zip(loras, (0.5, -1.0), (3, 1), strict=True):
        disturb(lora.weights(), 0.05)
        lora.strength = strength
        for name, (a, b) in lora.factors.items():
            update = torch.einsum("or,r...->o...", b.weight.flatten(1), a.weight)
            merged.network.get_parameter(f"{name}.weight").data += strength * ratio * update
    torch.testing.assert_close(Adapted(base, *loras)(x, t), merged(x, t), atol=1e-4, rtol=1e-4)


def test_in_a_stack_each_adapter_reads_its_own_condition(clip):
    base = own("transformer")
    tasks, (x, t) = [*TASKS, "controlnet"], inputs(base)
    adapters, conditions = zip(*(make(task, base, clip) for task in tasks), strict=True)
    conditions[-1]["control"].neg_()
    disturb([weight for adapter in adapters for weight in adapter.weights()], 0.02)
    stack, given = Adapted(base, *adapters), {"control_2": conditions[-1]["control"]}
    given |= {name: value for condition in conditions[:-1] for name, value in condition.items()}
    for adapter, condition in zip(adapters, conditions, strict=True):
        for other in adapters:
            other.strength = float(other is adapter)
        torch.testing.assert_close(stack(x, t, given), Adapted(base, adapter)(x, t, condition))


def test_bare_levels_leave_a_coarser_one():
    network = UNet2DModel(sample_size=8, block_out_channels=[8] * 4, norm_num_groups=4, layers_per_block=1)
    base = UNet2D(network, Discrete((0.1,)), "noise")
    for bare, kept in {0: "0123", 2: "23", 9: "3"}.items():
        levels = {site.partition(".resnets")[0] for site in Residual(base, bare_levels=bare).sites}
        assert levels == {
            "mid_block",
            *(f"down_blocks.{k}" for k in kept),
            *(f"up_blocks.{3 - int(k)}" for k in kept),
        }


def test_a_network_that_shares_our_name_is_not_taken_for_ours():
    class UNet(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Conv2d(1, 1, 1)

    base = NetworkDenoiser(UNet(), (1, 2, 2))
    assert LoRA(base).layers == ["extra"]
    with pytest.raises(ss.UserError, match="cannot copy the encoder of this UNet"):
        ControlNet(base)
    with pytest.raises(ss.UserError, match="no blocks of a known kind"):
        Residual(base)


@pytest.mark.parametrize("backbone", ["transformer", "unet"])
@pytest.mark.parametrize("task", TASKS)
def test_a_backbone_adapts_alike_in_a_plain_denoiser(task, backbone, clip):
    model = own(backbone)
    outputs = []
    for base in (model, NetworkDenoiser(model.network, model.shape, classes=model.classes)):
        adapter, condition = make(task, base, clip)
        disturb(adapter.weights(), 0.02)
        outputs.append(Adapted(base, adapter)(*inputs(base), condition))
    assert torch.equal(*outputs)


def test_a_network_of_ones_own_adapts_at_the_known_blocks_that_it_holds():
    network = torch.nn.ModuleDict({"first": own("transformer").network, "second": own("unet").network})
    base = NetworkDenoiser(network, (1, 7, 9))
    blocks = [name for name, module in network.named_modules() if isinstance(module, ResidualBlock)]
    assert Residual(base).sites == blocks
    assert "first.blocks.0.modulation" in LoRA(base, ["new"], targets="qkv").sites


@pytest.mark.parametrize(
    ("kind", "section"),
    [
        (LoRA, adaptation.LoRA),
        (Residual, adaptation.Residual),
        (ControlNet, adaptation.ControlNet),
        (IPAdapter, adaptation.IPAdapter),
    ],
)
def test_the_keywords_are_the_keys_of_the_config(kind, section):
    parameters = inspect.signature(kind).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords == section().model_dump()


def test_a_full_fine_tuning_is_copied_and_compiled():
    base = own("transformer")
    x, t = inputs(base)
    adapter = Full(base)
    disturb(adapter.weights())
    model = Adapted(base, adapter)
    expected = model(x, t)
    twin = copy.deepcopy(model)
    adapter.strength = 0.0
    torch.compiler.reset()
    for block in twin.base.network.blocks:
        block.compile(backend="eager", dynamic=False, fullgraph=True)
    torch.testing.assert_close(twin(x, t), expected)
    torch.testing.assert_close(model(x, t), base(x, t))


def test_classes_are_matched_by_name():
    base = own("transformer")
    model, (x, t) = Adapted(base, LoRA(base, ["shared", "new"])), inputs(base)
    assert model.classes == ["shared", "new", "old"]
    with pytest.raises(ss.UserError, match="by its name"):
        model.read(["2"])
    assert torch.equal(
        model(x, t, model.read(["old", "shared", "new"])), base(x, t, torch.tensor([0, 1, -1]))
    )


def test_a_fading_adapter_moves_the_clean_estimate_no_more_at_the_highest_noise(pipelines):
    base, moves = ss.load(pipelines / "ddpm", device="cpu"), {}
    x, t = inputs(base, (8.0, 150.0))
    for fade in ("auto", None):
        torch.manual_seed(0)
        model = Adapted(base, adapter := Residual(base, fade=fade))
        disturb(adapter.weights(), 0.02)
        moves[fade] = (model(x, t) - base(x, t)).flatten(1).norm(dim=1)
        torch.testing.assert_close(model(x, t[1].double())[1], model(x, t)[1], atol=1e-2, rtol=0)
    assert moves["auto"][1] < 2 * moves["auto"][0]
    assert moves[None][1] > 8 * moves[None][0]


def test_guidance_amplifies_a_control_only_when_it_is_alone(clip):
    base = own("transformer")
    (x, t), (adapter, control) = inputs(base), make("controlnet", base, clip)
    disturb(adapter.weights())
    model, both = Adapted(base, adapter), control | {"label": torch.tensor([0, 1, 0])}
    for condition, null in ((both, control), (control, None)):
        expected = torch.lerp(model(x, t, null), model(x, t, condition), 3.0)
        torch.testing.assert_close(ss.steering.CFG(model, 3)(x, t, condition), expected, atol=1e-4, rtol=0)


def test_derived_controls():
    step = torch.tensor([-0.25] * 4 + [0.25] * 4).expand(1, 3, 8, 8)
    assert controls.edges(step)[0, 0, 0].tolist() == [-1, -1, -1, 0, 0, -1, -1, -1]
    assert controls.lowres(step, 3)[0, 0, 0].tolist() == pytest.approx(
        [-0.25] * 3 + [0.25 / 3] * 3 + [0.25] * 2
    )
    assert (controls.mask(step) == 0)[0, 0].nonzero()[[0, -1]].tolist() == [[2, 2], [5, 5]]
    corner = controls.mask(step, torch.tensor([[0.0, 0.0, 1.0, 1.0]]))
    assert (corner == 0)[0, 0].nonzero()[[0, -1]].tolist() == [[0, 2], [1, 7]]


def test_dinov2_embeds_small_images_at_a_small_size():
    adapter, pixels = IPAdapter(own("transformer")), torch.rand(2, 1, 7, 9)
    assert (adapter.encoder.vision.side, adapter.encoder.width) == (28, 384)
    torch.testing.assert_close(adapter.convert(pixels), adapter.encoder.vision(pixels), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda base: LoRA(base, targets=["qkv", "modulatoin"]),
            "'modulatoin' matches nothing.*'modulation'",
        ),
        (lambda base: Residual(base, targets="blocks.9"), "adapter.targets: 'blocks.9' matches nothing"),
        (lambda base: LoRA(base, rank=0), "rank=0"),
        (lambda base: LoRA(Adapted(base, LoRA(base))), "plain diffusion model"),
        (
            lambda base: ss.sample(Adapted(base, ControlNet(base)), 1, {"control": torch.ones(1, 1, 4, 4)}),
            "size",
        ),
        (lambda base: ss.sample(Adapted(base, Residual(base, vector=2)), 1, torch.ones(1, 3)), "2 numbers"),
        (lambda base: ss.sample(Adapted(base, LoRA(base)), 1, torch.ones(1, 3)), "takes only label"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ss.UserError, match=message):
        make(own("transformer"))
