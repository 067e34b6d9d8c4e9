"""The built-in rewards, on real pretrained weights where they have any."""

import io

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import scoresteer as ss
from scoresteer.steering import load_reward
from scoresteer.steering.rewards.pixels import read_image


def picture(seed, side=32):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.BICUBIC)


def tensor(*images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def test_a_timm_classifier_gives_timms_own_log_probabilities():
    reward, image = load_reward("classifier:timm/resnet18.a1_in1k"), picture(0, 224)
    own = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own) | {"crop_pct": 1.0})
    label, x = torch.tensor([reward.classes.index("goldfish")]), tensor(image).requires_grad_()
    value = reward.train()(x, label)
    torch.testing.assert_close(value, own(transform(image)[None]).log_softmax(1)[:, 1], atol=1e-3, rtol=0)
    assert torch.autograd.grad(value, x)[0].abs().sum() > 0
    assert reward(torch.zeros(1, 1, 28, 28), label).isfinite().all()


def test_similarity_peaks_at_the_reference(tmp_path):
    picture(0).save(tmp_path / "a, b.png")
    same, other = load_reward(f"similarity:{tmp_path}/a, b.png")(tensor(picture(0), picture(1)))
    assert same == pytest.approx(1, abs=1e-4)
    assert other < 0.95


def test_an_encoder_without_a_trained_head_is_no_classifier():
    with pytest.raises(ss.UserError, match="no trained weights"):
        load_reward("classifier:facebook/dinov2-small")


@pytest.mark.parametrize("by_mask", [True, False], ids=["mask", "transparency"])
def test_inpainting_measures_the_known_pixels_alone(tmp_path, by_mask):
    image, hole = picture(0), np.zeros((32, 32), np.uint8)
    hole[:, 16:] = 255
    Image.fromarray(hole).save(tmp_path / "mask.png")
    Image.fromarray(np.dstack([image, 255 - hole * (not by_mask)])).save(tmp_path / "image.png")
    reward = load_reward(f"inpaint:{tmp_path}/image.png" + f",{tmp_path}/mask.png" * by_mask)
    x = tensor(image, image)
    x[0, ..., 16:] += 1
    x[1, ..., :16] += 0.5
    assert reward(x).tolist() == pytest.approx([0, -3 * 32 * 16 * 0.25 / 2], abs=1e-2)
    assert reward(torch.zeros(1, 1, 8, 12)) < 0


def test_jpeg_is_the_size_of_the_file():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8))
    for image in (noise, picture(0)):
        image.save(file := io.BytesIO(), "JPEG", quality=95)
        assert load_reward("jpeg")(tensor(image)).item() == pytest.approx(-file.tell() / 1000, rel=0.01)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("inpaint", "written inpaint:IMAGE,MASK"),
        ("jpeg:95", "written jpeg"),
        ("inpaint:{}/absent.png", "Cannot read the image"),
        ("inpaint:{}/whole.png", "marks all pixels or none"),
        ("{}/absent.py:f", "does not exist"),
    ],
)
def test_bad_names(tmp_path, name, message):
    picture(0).save(tmp_path / "whole.png")
    with pytest.raises(ss.UserError, match=message):
        load_reward(name.format(tmp_path))


def test_a_grey_image_is_measured_as_a_grey_file():
    picture(0).convert("L").save(file := io.BytesIO(), "JPEG", quality=95)
    x = torch.tensor(np.array(picture(0).convert("L")))[None, None] / 127.5 - 1
    assert load_reward("jpeg")(x).item() == pytest.approx(-file.tell() / 1000, rel=0.01)


def test_sixteen_bits_and_orientation_are_read(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)).save(tmp_path / "a.png", exif=exif)
    assert (255 * read_image(f"{tmp_path}/a.png")[0]).round().tolist() == [[0], [128], [255]]


def test_a_device_is_not_waited_for_until_the_values_are_verified(monkeypatch):
    reward = ss.steering.Reward(lambda x: x[:, 0].log())
    assert reward.measure(torch.ones(2, 1, device="meta")).is_meta  # reading one of its values would raise
    monkeypatch.setattr("scoresteer.steering.reward.on_host", lambda value: False)
    reward = ss.steering.Reward(reward.function)
    assert reward.measure(torch.tensor([[1.0], [-1.0]])).tolist() == [0, -torch.inf]
    with pytest.raises(ss.UserError, match="returned NaN"):
        reward(torch.ones(2, 1))
