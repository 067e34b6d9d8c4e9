"""Pretrained bases, and files that pass between us and stock diffusers and peft."""

import shutil

import diffusers
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from diffusers.models.attention_processor import Attention, AttnProcessor
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

import scoresteer as ss
from scoresteer.adapters import Adapted, LoRA, read_lora
from scoresteer.files import write_text
from tests.adapters.conftest import ddpm
from tests.adapters.helpers import SIZE, adapt, assert_names_no_path, disturb, inputs
from tests.support import cli, train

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
    assert_names_no_path(folder / "export", folder.parent)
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


def test_a_custom_attention_processor_takes_effect(pipelines):
    class Halved(AttnProcessor):
        def __call__(self, attention, hidden_states, **options):
            return super().__call__(attention, hidden_states, **options) / 2

    base = ss.load(pipelines / "ddpm", device="cpu")
    unet = stock(pipelines / "ddpm").unet
    assert list(map(type, base.network.modules())) == list(map(type, unet.modules()))
    x, t = inputs(base)
    before = base.predict("noise", x, t)
    for module in (*base.modules(), *unet.modules()):
        if isinstance(module, Attention):
            module.set_processor(Halved())
    expected = unet(x, t - 1).sample
    assert (expected - before).abs().max() > 1e-2
    for model in (base, Adapted(base, LoRA(base))):
        torch.testing.assert_close(model.predict("noise", x, t), expected, atol=1e-4, rtol=0)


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


@pytest.mark.parametrize("downloaded", [False, True])
def test_merging_keeps_the_safety_checker_or_says_that_it_is_absent(
    downloaded, pipelines, captioned, clip, tmp_path
):
    vision = transformers.CLIPVisionConfig.from_pretrained(clip).to_dict()
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=12))
    extractor = transformers.AutoImageProcessor.from_pretrained(clip)
    stock(pipelines / "sd1", safety_checker=checker, feature_extractor=extractor).save_pretrained(
        base := tmp_path / "base"
    )
    for private in ("logs/events.host", "checkpoint-500/optimizer.bin", "unmerged.safetensors", "notes.json"):
        write_text(base / private, str(tmp_path))
    if not downloaded:  # as for a hub id
        shutil.rmtree(base / "safety_checker")
    model, folder = exported("lora", base, captioned, tmp_path, merge=True)
    pipeline = stock(folder)
    assert (pipeline.safety_checker is not None) == downloaded
    assert ("lacks the base's safety checker" in (folder / "README.md").read_text()) != downloaded
    assert_same_step(model, {}, pipeline)


def test_an_export_finds_a_local_base_where_it_was_or_beside_itself(pipelines, captioned, tmp_path):
    base = shutil.copytree(pipelines / "ddpm", tmp_path / "private" / "ddpm")
    model, folder = exported("adapter", base, captioned, tmp_path)
    arguments = *inputs(model), torch.tensor([0, 1, -1])
    (tmp_path / "given").mkdir()
    moved = folder.rename(tmp_path / "given" / "export")
    assert torch.equal(ss.load(moved, device="cpu")(*arguments), model(*arguments))
    base = base.rename(tmp_path / "lost")
    with pytest.raises(ss.UserError, match=r"given/ddpm does not exist.* give it as MODEL with --adapter"):
        ss.load(moved)
    base.rename(tmp_path / "given" / "ddpm")
    assert torch.equal(ss.load(moved, device="cpu")(*arguments), model(*arguments))


def test_a_recipient_puts_the_bases_autoencoder_beside_the_export(
    pipelines, captioned, tmp_path, monkeypatch
):
    options = f"data.autoencoder={pipelines / 'dit/vae'}", "trainer.max_steps=1", "evaluation.every=0"
    model, _ = exported("lora", train(captioned, tmp_path / "base", *options).path, captioned, tmp_path)
    cli("export", tmp_path / "run", "--out", folder := tmp_path / "whole", "--with-base")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
    assert "`../dit/vae`" in (folder / "README.md").read_text()
    shutil.copytree(pipelines / "dit/vae", tmp_path / "dit/vae")
    theirs, x = ss.load(folder, device="cpu"), inputs(model)[0]
    assert theirs.base.signature.autoencoder == str(tmp_path / "dit/vae")
    assert torch.equal(theirs.decode(x), model.decode(x))


def test_a_unet_with_class_embeddings_adapts_only_on_its_own_labels(captioned, tmp_path):
    ddpm(num_class_embeds=2).save_pretrained(base := tmp_path / "base")
    images = np.zeros((8, SIZE, SIZE, 3), np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=np.arange(8) % 2)
    ss.pack(tmp_path / "a.npz", own := tmp_path / "shards", workers=0)
    for data, dropout in [(own, 0.1), (captioned, 0)]:
        with pytest.raises(ss.UserError, match="class embeddings but no null class"):
            adapt("lora", base, tmp_path / "run", f"data.path={data}", f"loss.condition_dropout={dropout}")
        assert not (tmp_path / "run").exists()
    run = adapt("lora", base, tmp_path / "run", f"data.path={own}", "loss.condition_dropout=0")
    assert ss.sample(ss.load(run.path), 2, [0, 1], steps=2).isfinite().all()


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


def test_the_cards_code_runs_our_lora_in_a_stock_unet_pipeline(pipelines, captioned, tmp_path):
    model, folder = exported("lora", pipelines / "ddpm", captioned, tmp_path, "lora.alpha=40")
    pipeline, seen = stock(pipelines / "ddpm"), []
    code = (folder / "README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(code, {"diffusers": diffusers, "peft": peft, "pipeline": pipeline, "THIS_FOLDER": folder})
    pipeline.unet.register_forward_hook(lambda _, args, output: seen.append((*args, output.sample)))
    pipeline(num_inference_steps=4, generator=torch.manual_seed(0))
    assert len(seen) == 4
    for x, step, noise in seen:  # the first is above the level at which it fades
        torch.testing.assert_close(model.predict("noise", x, step + 1.0), noise, atol=1e-4, rtol=0)
        with model.at(0):
            assert (model.predict("noise", x, step + 1.0) - noise).abs().max() > 1e-2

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
