"""Other people's LoRAs give the outputs of peft itself, or are refused by name."""

import json

import diffusers
import peft
import pytest
import torch

import scoresteer as ss
from scoresteer.adapters import Adapted, read_lora

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PATTERNS = {"rank_pattern": {"to_q": 3}, "alpha_pattern": {"to_v": 1}}


def stock_unet(pipelines, name="ddpm"):
    kind = diffusers.UNet2DModel if name == "ddpm" else diffusers.UNet2DConditionModel
    return kind.from_pretrained(pipelines / name / "unet").eval()


def lora_config(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ["to_q", "to_v"]} | options)


@torch.no_grad()
def imitate_training(network):
    torch.manual_seed(0)
    for weight in (p for p in network.parameters() if p.requires_grad):
        weight.add_(torch.randn_like(weight), alpha=0.1)


def saved_by_peft(pipelines, folder, **options):
    trained = peft.get_peft_model(stock_unet(pipelines), lora_config(**options))
    imitate_training(trained)
    trained.save_pretrained(folder)
    return trained


@torch.no_grad()
def assert_same_noise(pipelines, path, network):
    base = ss.load(pipelines / "ddpm", device="cpu")
    x = torch.randn(2, *base.shape)
    t = torch.tensor([300.0, 700.0])
    ours = Adapted(base, read_lora(base, path)).predict("noise", x, t)
    torch.testing.assert_close(ours, network.eval()(x, t - 1).sample, atol=1e-4, rtol=0)
    assert (ours - base.predict("noise", x, t)).abs().max() > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": start} for start in ("pissa", "olora", "gaussian", "orthogonal", False)),
        *({"init_lora_weights": start, "use_rslora": True} | PATTERNS for start in ("pissa", "olora", True)),
        {"target_modules": ["conv1", "to_out.0"], "lora_dropout": 0.5},
    ],
    ids=str,
)
def test_it_gives_pefts_output(pipelines, tmp_path, options):
    saved_by_peft(pipelines, tmp_path, **options)
    assert_same_noise(pipelines, tmp_path, peft.PeftModel.from_pretrained(stock_unet(pipelines), tmp_path))


def test_a_renamed_file_keeps_the_settings_beside_it(pipelines, tmp_path):
    trained = saved_by_peft(pipelines, tmp_path, init_lora_weights="pissa")
    renamed = (tmp_path / "adapter_model.safetensors").rename(tmp_path / "style.safetensors")
    assert_same_noise(pipelines, renamed, trained)


@pytest.mark.parametrize("start", [True, "pissa"])
def test_the_header_that_a_diffusers_model_writes_is_read(pipelines, tmp_path, start):
    trained = stock_unet(pipelines, "sd1")
    trained.add_adapter(lora_config(init_lora_weights=start))
    imitate_training(trained)
    trained.save_lora_adapter(tmp_path)
    base = ss.load(pipelines / "sd1", device="cpu")
    x = torch.randn(1, *base.shape)
    t = torch.tensor([300.0])
    text = base.read(["a cat"])
    ours = Adapted(base, read_lora(base, tmp_path)).predict("noise", x, t, text)
    torch.testing.assert_close(ours, trained(x, t - 1, text["text"]).sample, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "lora_only"}, "bias='lora_only'"),
        ({"modules_to_save": ["conv_out"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2"),  # its decomposition is random
    ],
)
def test_a_variant_is_refused_by_name(pipelines, tmp_path, options, name):
    saved_by_peft(pipelines, tmp_path, **options)
    with pytest.raises(ss.UserError, match=f"trained with .*{name}"):
        read_lora(ss.load(pipelines / "ddpm"), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"use_a_later_invention": True}, "use_a_later_invention"),
        ({"alpha_pattern": {"(": 1}}, "alpha that cannot be read"),
    ],
)
def test_a_variant_that_only_its_settings_give_away_is_refused(pipelines, tmp_path, settings, message):
    saved_by_peft(pipelines, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(ss.UserError, match=message):
        read_lora(ss.load(pipelines / "ddpm"), tmp_path)
