"""Pretrained bases, and files that pass between us and stock diffusers and peft."""

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

import scoresteer as ss
from scoresteer.adapters import Adapted, read_lora
from tests.adapters.helpers import SIZE, adapt, disturb, inputs
from tests.support import cli

PROMPTS = ["a cat", "a dog", ""]


def stock(folder, **parts):
    kind = (
        diffusers.StableDiffusionControlNetPipeline if "controlnet" in parts else diffusers.DiffusionPipeline
    )
    pipeline = kind.from_pretrained(folder, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def exported(task, base, data, folder, *overrides, merge=False):
    run = adapt(task, base, folder / "run", f"data.path={data}", *overrides)
    cli("export", run.path, "--out", folder / "export", *["--merge"] * merge)
    return ss.load(run.path, device="cpu"), folder / "export"


def assert_same_step(model, condition, pipeline, **arguments):
    """What the pipeline's U-Net predicts in a guided step of its own, against our prediction."""
    seen, (x, _) = [], inputs(model)
    pipeline.unet.register_forward_hook(lambda _, args, output: seen.append((args[1], output[0])))
    pipeline.scheduler.register_to_config(steps_offset=400)
    pipeline(PROMPTS, latents=x, num_inference_steps=1, output_type="latent", guidance_scale=2, **arguments)
    [(step, both)], condition = seen, model.read(PROMPTS) | condition
    kind = getattr(model, "base", model).prediction
    found = ss.steering.CFG(model, 2).predict(kind, x, step + 1.0, condition)
    torch.testing.assert_close(found, torch.lerp(*both.chunk(2), 2.0), atol=1e-4, rtol=0)
    if isinstance(model, Adapted):
        with model.at(0):
            assert (
                ss.steering.CFG(model, 2).predict(kind, x, step + 1.0, condition) - found
            ).abs().max() > 1e-2


@pytest.mark.parametrize("version", ["sd1", "sd2"])
def test_stable_diffusion_is_stock(version, pipelines):
    assert_same_step(ss.load(pipelines / version, device="cpu"), {}, stock(pipelines / version))


def test_dit_is_stock(pipelines, captioned, tmp_path):
    model = ss.load(pipelines / "dit", device="cpu")
    assert model.classes == ["crane (0)", "tench", "crane (2)"]
    x, t = inputs(model)
    expected = stock(pipelines / "dit").transformer(x, t - 1, torch.tensor([2, 0, 3])).sample[:, :4]
    torch.testing.assert_close(
        model.predict("noise", x, t, torch.tensor([2, 0, -1])), expected, atol=1e-4, rtol=0
    )
    run = adapt("lora", pipelines / "dit", tmp_path, f"data.path={captioned}", "evaluation.every=4")
    assert run.results()[0].rows == ["cat", "dog"]


@pytest.mark.parametrize("merge", [False, True])
def test_diffusers_loads_our_lora(merge, pipelines, captioned, tmp_path):
    options = ["lora={rank: 4, alpha: 12, targets: [to_q, to_v, to_out.0, conv1, proj_in]}"]
    model, folder = exported("lora", pipelines / "sd1", captioned, tmp_path, *options, merge=merge)
    pipeline = stock(folder if merge else pipelines / "sd1")
    if not merge:
        pipeline.load_lora_weights(folder)
    assert_same_step(model, {}, pipeline)


@pytest.mark.parametrize("source", ["shards", "edges"])
def test_diffusers_loads_our_controlnet(source, pipelines, captioned, tmp_path):
    options = [f"controlnet.control={source}", "evaluation.every=4"]
    model, folder = exported("controlnet", pipelines / "sd2", captioned, tmp_path, *options)
    pipeline = stock(pipelines / "sd2", controlnet=diffusers.ControlNetModel.from_pretrained(folder))
    control, model.strength = torch.rand(3, 3, SIZE, SIZE), 3.0
    assert_same_step(
        model, {"control": 2 * control - 1}, pipeline, image=control, controlnet_conditioning_scale=3.0
    )


def test_diffusers_loads_our_ip_adapter(pipelines, captioned, clip, tmp_path):
    model, folder = exported(
        "ip-adapter", pipelines / "sd1", captioned, tmp_path, f"ip_adapter.encoder={clip}"
    )
    pipeline = stock(
        pipelines / "sd1",
        image_encoder=transformers.CLIPVisionModelWithProjection.from_pretrained(clip),
        feature_extractor=transformers.AutoImageProcessor.from_pretrained(clip),
    )
    pipeline.load_ip_adapter(folder, "", "ip_adapter.safetensors", image_encoder_folder=None)
    image = torch.randint(256, (SIZE, SIZE, 3), dtype=torch.uint8)
    pixels = image.permute(2, 0, 1).expand(3, -1, -1, -1) / 127.5 - 1
    assert_same_step(model, {"prompt_image": pixels}, pipeline, ip_adapter_image=image.numpy())


def test_peft_loads_our_lora_for_a_unet(pipelines, captioned, tmp_path):
    model, folder = exported("lora", pipelines / "ddpm", captioned, tmp_path, "lora.alpha=40")
    network = peft.PeftModel.from_pretrained(stock(pipelines / "ddpm").unet, folder)
    x, t = inputs(model, (0.5, 5.0))
    torch.testing.assert_close(model.predict("noise", x, t), network(x, t - 1).sample, atol=1e-4, rtol=0)

    cli("export", tmp_path / "run", "--out", tmp_path / "merged", "--merge")
    merged, arguments = (
        ss.load(tmp_path / "merged", device="cpu"),
        (*inputs(model, (1.0, 99.0)), torch.arange(2)),
    )
    torch.testing.assert_close(*(m.predict("noise", *arguments) for m in (merged, model)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["diffusers", "peft", "kohya"])
def test_we_load_their_loras(layout, pipelines, tmp_path):
    pipeline, base = stock(pipelines / "sd1"), ss.load(pipelines / "sd1", device="cpu")
    patterns = {} if layout == "kohya" else {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"conv1": 1}}
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_k", "to_out.0", "conv1"], **patterns)
    wrapped = peft.get_peft_model(pipeline.unet, config)
    disturb(p for p in wrapped.parameters() if p.requires_grad)
    state = {
        k.removeprefix("base_model.model."): v for k, v in peft.get_peft_model_state_dict(wrapped).items()
    }
    if layout == "peft":
        wrapped.save_pretrained(tmp_path)
    elif layout == "diffusers":
        pipeline.save_lora_weights(tmp_path, state, unet_lora_adapter_metadata=config.to_dict())
    else:
        tensors = {}
        for key, value in state.items():
            layer, part = key.removesuffix(".weight").split(".lora_")
            name, part = "lora_unet_" + layer.replace(".", "_"), {"A": "down", "B": "up"}[part]
            tensors |= {f"{name}.lora_{part}.weight": value, f"{name}.alpha": torch.tensor(12.0)}
        safetensors.torch.save_file(tensors, tmp_path / "style.safetensors")
    assert_same_step(Adapted(base, read_lora(base, tmp_path)), {}, pipeline)
    options = ["--adapter", f"{tmp_path}:0.5", "--prompt", "a cat", "--n", 1, "--steps", 1]
    assert "Wrote 1" in cli("sample", pipelines / "sd1", "--out", tmp_path / "samples", *options)
    with pytest.raises(ss.UserError, match="made for another base"):
        read_lora(ss.load(pipelines / "dit"), tmp_path)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("unet.conv_in.lora_magnitude_vector", "not a plain LoRA"),
        ("unet.conv_in.lora_A.weight", "do not fit conv_in"),
    ],
)
def test_no_part_of_a_lora_is_dropped(key, message, pipelines, tmp_path):
    safetensors.torch.save_file({key: torch.ones(2, 2)}, tmp_path / "a.safetensors")
    with pytest.raises(ss.UserError, match=message):
        read_lora(ss.load(pipelines / "ddpm"), tmp_path)
