"""diffusers pipelines as denoisers, against diffusers' own DDIM."""

import json

import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel

import scoresteer as ss
from scoresteer.diffusion import Euler, Randomness, integrate
from tests.support import cli

CIFAR = "google/ddpm-cifar10-32"


def save(folder, unet=(), safe=True, **scheduler):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {
        "sample_size": (8, 12),
        "block_out_channels": (8, 8),
        "norm_num_groups": 4,
        "layers_per_block": 1,
    }
    network = UNet2DModel(**blocks, **sizes, **dict(unet))
    DDPMPipeline(network, DDPMScheduler(**scheduler)).save_pretrained(folder, safe_serialization=safe)
    return folder


def assert_same_ddim(name, steps, tolerance, label=None):
    model, pipeline = ss.load(name, device="cpu"), DDPMPipeline.from_pretrained(name)
    model.autocast = None
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    scheduler.set_timesteps(steps)
    randomness = Randomness.of(0, torch.arange(1))
    theirs = noise = randomness.normal(model.shape)
    times = torch.cat([scheduler.timesteps + 1.0, torch.zeros(1)]).double()
    with torch.no_grad():
        for t in scheduler.timesteps:
            theirs = scheduler.step(pipeline.unet(theirs, t, label).sample[:, :3], t, theirs).prev_sample
        ours = integrate(model, noise, times, label, Euler(model.schedule), randomness)
    assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


def test_cifar_samples_equal_diffusers():
    assert_same_ddim(CIFAR, 5, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"},
        {"prediction_type": "sample", "beta_schedule": "scaled_linear", "num_train_timesteps": 200},
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        {"trained_betas": [0.01 * (k + 1) for k in range(20)], "num_train_timesteps": 20},
        {"unet": {"out_channels": 6}},
        {"unet": {"time_embedding_type": "learned", "num_train_timesteps": 1000}},
    ],
    ids=str,
)
def test_a_checkpoints_own_process(tmp_path, options):
    assert_same_ddim(save(tmp_path, **options), 4, 1e-4)
    assert ss.sample(ss.load(tmp_path), 2, steps=3).isfinite().all()


def test_class_embeddings_have_no_null(tmp_path):
    assert_same_ddim(save(tmp_path, {"num_class_embeds": 7}), 4, 1e-4, torch.tensor([6]))
    with pytest.raises(ss.UserError, match="no null class"):
        ss.sample(ss.steering.CFG(ss.load(tmp_path), 2), 1, 3)


def test_steering_from_the_command_line(tmp_path):
    line = ("--method", "smc", "--reward", "jpeg", "--n", 2, "--steps", 3, "--json")
    summary = json.loads(cli("sample", save(tmp_path / "model"), "--out", tmp_path / "out", *line))
    assert -1 < summary["figures"]["log_z"] < -0.6  # kilobytes: little more than a JPEG's tables


def test_pickles_are_refused(tmp_path):
    with pytest.raises(ss.UserError, match="no safetensors"):
        ss.load(save(tmp_path, safe=False))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "pipeline of UNet2DModel, VQModel"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow_prediction"}, "flow_prediction"),
        ("unet/config.json", {"num_class_embeds": 3}, "class_embedding"),
    ],
)
def test_pipelines_that_would_be_misread(tmp_path, file, changes, message):
    path = save(tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ss.UserError, match=message):
        ss.load(tmp_path)


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(ss.UserError, match=r"model_index\.json"):
        ss.load(tmp_path)
