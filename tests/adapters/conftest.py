"""Small seeded pipelines, saved in diffusers' real layouts, and data for them."""

import diffusers
import numpy as np
import pytest
import torch
import transformers

import scoresteer as ss
from tests.adapters.helpers import SIZE


@pytest.fixture(scope="module", autouse=True)
def float32():
    """The tolerances here are float32's, also on a CPU that has bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCORESTEER_BF16", "0")
        yield


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks)


def ddpm(**options):
    unet = diffusers.UNet2DModel(
        sample_size=SIZE,
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
        dropout=0.5,
        **options,
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "num_embeds_ada_norm": 3}
    network = diffusers.DiTTransformer2DModel(sample_size=SIZE // 2, out_channels=8, **sizes)
    names = {0: "crane", 1: "tench, Tinca tinca", 2: "crane"}
    pipeline = diffusers.DiTPipeline(network, vae(), diffusers.DDIMScheduler())
    pipeline.register_to_config(id2label=names)
    return pipeline


def stable(second=False):
    """Version 2 has linear projections and predicts the velocity."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
        use_linear_projection=second,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    )
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: k for k, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=9)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(bos_token_id=0, eos_token_id=1, **sizes))
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.012,
        clip_sample=False,
        steps_offset=1,
        prediction_type="v_prediction" if second else "epsilon",
    )
    return diffusers.StableDiffusionPipeline(vae(), text, tokenizer, unet, scheduler, None, None, None, False)


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for name, make in {"ddpm": ddpm, "dit": dit, "sd1": stable, "sd2": lambda: stable(True)}.items():
        torch.manual_seed(0)
        make().save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A seeded CLIP image tower, with its processor."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("clip")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(image_size=SIZE, patch_size=4, projection_dim=12, **sizes)
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(size=SIZE, crop_size=SIZE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    """24 images with a class, a caption and a control each."""
    folder, random = tmp_path_factory.mktemp("captioned"), np.random.default_rng(0)
    images, labels = random.integers(0, 256, (24, SIZE, SIZE, 3), np.uint8), np.arange(24) % 2
    captions = np.array(["a cat", "a dog"])[labels]
    np.savez(folder / "a.npz", images=images, labels=labels, captions=captions, controls=images[..., :1])
    ss.pack(folder / "a.npz", folder / "shards", classes=["cat", "dog"], workers=0)
    return folder / "shards"
