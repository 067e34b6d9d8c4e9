"""Latents and text embeddings, through real pretrained weights."""

import numpy as np
import pytest
import torch
import transformers

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.text import TextEncoder
from tests.data.helpers import batches, picture, placed

VAE, BERT, T5 = "stabilityai/sd-vae-ft-mse", "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
CAPTIONS = ["a coat", "", "a photo of an ankle boot, in black", "a coat"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoders") / "source.npz"
    np.savez(path, images=[np.array(picture(n, 16, 24)) for n in range(4)], captions=CAPTIONS)
    return path


def test_the_vae_reconstructs_and_is_frozen_but_differentiable():
    autoencoder = Autoencoder(VAE).train()
    x = torch.from_numpy(np.array(picture(0, 64, 64).convert("L")))[None, None] / 127.5 - 1
    latents = autoencoder.encode(x).requires_grad_()
    decoded = autoencoder.decode(latents)
    assert latents.shape[1:] == autoencoder.latent_shape((64, 64)) == (4, 8, 8)
    assert (decoded - x).abs().mean() < 0.3 * (x - x.mean()).abs().mean()
    decoded.sum().backward()
    assert latents.grad.abs().sum() > 0
    assert not autoencoder.vae.training
    assert all(weight.grad is None for weight in autoencoder.parameters())
    with pytest.raises(UserError, match="divides by 8, not 28x28"):
        autoencoder.latent_shape((28, 28))


def test_packed_latents_and_embeddings_equal_those_made_on_the_fly(source, tmp_path):
    pack(source, tmp_path / "plain")
    pack(source, tmp_path / "rich", autoencoder=VAE, flip=True, text_encoder=BERT)
    packed = ShardDataModule(tmp_path / "rich", batch_size=8, flip=True)
    length = packed.info.text_length
    live = ShardDataModule(
        tmp_path / "plain", batch_size=8, flip=True, autoencoder=VAE, text_encoder=BERT, text_length=length
    )
    assert "latent" in next(iter(packed.train_dataloader()))
    [(x, condition)], [(expected, live_condition)] = batches(packed, 1), batches(live, 1)
    assert x.shape[1:] == packed.info.shape == live.info.shape == (4, 2, 3)
    assert packed.catalog.manifest.latents.std == pytest.approx(x.std().item(), rel=0.15)
    torch.testing.assert_close(x, expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(condition, live_condition, atol=5e-3, rtol=0, equal_nan=True)
    assert sorted((~condition["text"].isnan()).all(2).sum(1).tolist()) == [0, 0, 4, 4, 4, 4, length, length]
    assert batches(placed(packed, 1, 2), 1)[0][0].equal(x[4:])
    assert packed.images(torch.arange(4))[0].equal(live.images(torch.arange(4))[0])
    assert live.conditions(torch.tensor([2]))["text"].shape == (1, length, 384)
    assert packed.info.fingerprint == live.info.fingerprint


def test_latent_shards_keep_their_pixels_and_flips_need_mirrored_latents(source, tmp_path):
    pack(source, tmp_path, autoencoder=VAE, size=8)
    data = ShardDataModule(tmp_path, conditions=["pixels"], batch_size=4)
    x, condition = data.on_after_batch_transfer(batch := next(iter(data.train_dataloader())))
    assert x.shape == (4, 4, 1, 1)
    assert condition["pixels"].equal(data.images(batch["index"])[0] / 127.5 - 1)
    with pytest.raises(UserError, match="--flip"):
        ShardDataModule(tmp_path, flip=True)


def seeded_clip(folder, whole):
    """CLIP's architecture with seeded weights, under a real tokenizer."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    if whole:
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    else:
        model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(BERT).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("name", "dim"), [(BERT, 384), (T5, 512), ("clip", 32), ("clip text", 32)])
def test_an_embedding_does_not_depend_on_its_batch(name, dim, tmp_path):
    encoder = TextEncoder(seeded_clip(tmp_path, name == "clip") if "clip" in name else name, 16).train()
    together, [alone] = encoder(CAPTIONS), encoder(CAPTIONS[:1])
    assert encoder.dim == together.shape[2] == dim
    torch.testing.assert_close(together[3, : len(alone)], alone, atol=1e-4, rtol=0)
    assert together[3, len(alone) :].isnan().all()
    assert together[1].isnan().all()
    assert together[2].isfinite().all()
    assert encoder(["word " * 999]).shape == (1, 16, dim)


def test_a_pipelines_encoder_keeps_its_padding(tmp_path):
    name = seeded_clip(tmp_path / "text_encoder", whole=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT, model_max_length=12)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    tokens = tokenizer(CAPTIONS[:2], padding="max_length", return_tensors="pt").input_ids
    expected = transformers.CLIPTextModel.from_pretrained(name)(tokens).last_hidden_state
    encoder = TextEncoder(name)
    torch.testing.assert_close(encoder.states(CAPTIONS[:2]), expected)
    assert encoder(CAPTIONS[:2]).isnan().flatten(1).float().mean(1).tolist() == [0, 1]


@pytest.mark.parametrize("encoder", [Autoencoder, TextEncoder])
def test_missing_weights_are_one_message(encoder, tmp_path):
    with pytest.raises(UserError, match=f"^Cannot load .*{tmp_path.name}[^\n]*$"):
        encoder(str(tmp_path))


def test_pickled_weights_are_not_loaded(tmp_path):
    encoder = TextEncoder(seeded_clip(tmp_path, whole=False))
    torch.save(encoder.model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        TextEncoder(str(tmp_path))
