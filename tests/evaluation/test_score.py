import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import scoresteer as ss
from scoresteer.datamodules.image_set import ImageSet
from scoresteer.evaluation.features import Features
from scoresteer.pixels import to_pixels
from scoresteer.records.figures import Scored
from tests.support import cli, latest_result, spawn


def score(*arguments):
    return Scored(**json.loads(cli("score", *arguments, "--json")))


def close(figures):
    return {name: pytest.approx(figure, rel=1e-4, abs=1e-6) for name, figure in figures.items()}


def pixels(n, seed=0, shape=(8, 12, 3)):
    return np.random.default_rng(seed).integers(0, 256, (n, *shape), np.uint8)


def folder_of(images, folder):
    folder.mkdir()
    for k, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{k:03}.png")
    return folder


class Colours(Features):
    """The mean of each channel: features that a test can compute for itself."""

    name = "inception"

    def __init__(self, weights):
        super().__init__()
        self.one = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        features = images.expand(-1, 3, -1, -1).float().mean((2, 3))
        return features, features[:, :0]


@pytest.fixture
def colours(monkeypatch):
    monkeypatch.setattr("scoresteer.evaluation.features.Inception", Colours)


def test_score_agrees_with_the_callback_on_what_sample_writes(tiny_shards, tiny_run, tmp_path):
    result = latest_result(tiny_run)
    cli("sample", tiny_run.path, "--out", tmp_path / "png", "--n", 13)
    cli("sample", tiny_run.path, "--out", tmp_path / "npz", "--n", 13, "--npz")
    for images in ("png", "png/images", "npz/samples.npz"):
        scored = score(tmp_path / images, tiny_shards, "--features", "classifier")
        assert scored.figures == close(result.best.figures)
        assert scored.protocol.model_dump().items() <= result.protocol.model_dump().items()
    assert score(tmp_path / "npz", tiny_run.path).figures == scored.figures
    table = cli("score", tmp_path / "npz", tiny_run.path)
    assert "classifier distance" in table and "FID" not in table and "13 images" in table


def test_two_ranks_write_and_score_the_same_batch(tiny_run, tmp_path):
    cli("sample", tiny_run.path, "--out", tmp_path / "png", "--n", 7)
    spawn("sample", tiny_run.path, "--out", tmp_path / "npz", "--n", 7, "--npz", "--devices", 2)
    batch = np.load(tmp_path / "npz" / "samples.npz")
    written = np.stack([Image.open(path) for path in sorted(tmp_path.glob("png/images/*"))])
    assert np.abs(batch["arr_0"].astype(int) - written).max() <= 1 and batch["arr_0"].dtype == np.uint8
    labels = json.loads((tmp_path / "png" / "samples.json").read_text())["labels"]
    assert batch["classes"][batch["arr_1"]].tolist() == labels and not list(tmp_path.glob("npz/.*"))
    shared = spawn("score", tmp_path / "npz", tiny_run.path, "--json", "--devices", 2).stdout
    assert Scored(**json.loads(shared)).figures == close(score(tmp_path / "npz", tiny_run.path).figures)


def test_a_stopped_batch_goes_on(tiny_run, tmp_path, monkeypatch):
    options, drawn = ["--n", 9, "--batch-size", 3, "--npz"], []
    cli("sample", tiny_run.path, "--out", tmp_path / "whole", *options)

    def fragile(x):
        drawn.append(len(x))
        return to_pixels(x * (torch.nan if len(drawn) == 3 else 1))

    monkeypatch.setattr("scoresteer.jobs.sampling.to_pixels", fragile)
    with pytest.raises(ss.UserError, match="NaN"):
        cli("sample", tiny_run.path, "--out", tmp_path / "parts", *options)
    cli("sample", tiny_run.path, "--out", tmp_path / "parts", *options)
    whole, parts = (np.load(tmp_path / name / "samples.npz")["arr_0"] for name in ("whole", "parts"))
    assert len(drawn) == 4 and (whole == parts).all()


def test_labels_are_matched_by_name_even_if_the_names_are_numbers(colours, tmp_path):
    labels = np.arange(30) % 3
    images = (pixels(30) // 4 + 150 * np.eye(3)[labels][:, None, None]).astype(np.uint8)
    np.savez(tmp_path / "real.npz", images, labels + 1)
    np.savez(tmp_path / "fake.npz", images, 2 - labels, classes=["3", "2", "1"])
    assert score(tmp_path / "fake.npz", tmp_path / "real.npz").agreement == 1
    np.savez(tmp_path / "uneven.npz", images[[0, *range(1, 30, 3)]], labels[[0, *range(1, 30, 3)]] + 1)
    np.savez(tmp_path / "plain.npz", images[[0, *range(1, 30, 3)]])
    uneven, plain = (score(tmp_path / name, tmp_path / "real.npz") for name in ("uneven.npz", "plain.npz"))
    assert uneven.distance_error == plain.distance_error  # such labels were not fixed in advance


def test_every_form_of_the_same_images_scores_the_same(colours, tmp_path):
    fake, real = pixels(20) // 2, pixels(30, seed=1)
    np.savez(tmp_path / "fake.npz", fake)
    np.savez_compressed(tmp_path / "compressed.npz", images=fake.transpose(0, 3, 1, 2).copy())
    np.savez(tmp_path / "wide.npz", fake.astype(np.int64))
    np.savez(tmp_path / "real.npz", real)
    ss.pack(tmp_path / "real.npz", tmp_path / "shards", validation=0, workers=0)
    expected = close(score(tmp_path / "fake.npz", tmp_path / "real.npz").figures)
    assert expected.keys() == {"distance", "kid", "precision", "recall"}
    for images in (tmp_path / "compressed.npz", tmp_path / "wide.npz", folder_of(fake, tmp_path / "fake")):
        assert score(images, tmp_path / "real.npz").figures == expected
    for reference in (tmp_path / "shards", folder_of(real, tmp_path / "real")):
        assert score(tmp_path / "fake.npz", reference).figures == expected
    np.savez(tmp_path / "real.npz", real // 2)  # the cache follows the contents
    assert (
        score(tmp_path / "fake.npz", tmp_path / "real.npz").distance < 100 < expected["distance"].expected[0]
    )


def test_published_statistics_give_the_distance(colours, tmp_path):
    means = (fake := pixels(20)).mean((1, 2))
    statistics = {"mu": means.mean(0) + 2, "sigma": 4 * np.cov(means.T)}
    np.savez(tmp_path / "fake.npz", fake)
    np.savez(tmp_path / "bare.npz", **statistics)
    np.savez(tmp_path / "adm.npz", pixels(30, seed=1), **statistics)
    bare, adm = (score(tmp_path / "fake.npz", tmp_path / name) for name in ("bare.npz", "adm.npz"))
    assert bare.distance == adm.distance == pytest.approx(3 * 2**2 + np.cov(means.T).trace(), rel=1e-4)
    assert bare.precision is None and adm.precision > 0.5
    assert "published statistics" in cli("score", tmp_path / "fake.npz", tmp_path / "bare.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": np.zeros(2048), "sigma": np.eye(3)}, r"shapes \(D,\) and \(D, D\)"),
        ({"mu": np.zeros(3)}, r"shapes \(D,\) and \(D, D\)"),
        ({"mu": np.full(3, np.nan), "sigma": np.eye(3)}, "finite"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, "of 5 features, and inception gives 3"),
        ({"mu": np.array([print]), "sigma": np.eye(3)}, "pickled"),
        ({"arr_0": np.array([print])}, "pickled"),
        ({"arr_0": pixels(4), "arr_1": np.array([print] * 4)}, "pickled"),
        ({"arr_0": pixels(4) / 255}, "range is ambiguous"),
        ({"arr_0": pixels(4), "arr_1": np.arange(3)}, "4 images and 3 labels"),
        ({"arr_0": pixels(1)}, "at least two"),
    ],
)
def test_a_wrong_reference_is_named(colours, tmp_path, arrays, message):
    np.savez(tmp_path / "fake.npz", pixels(6))
    np.savez(tmp_path / "wrong.npz", **arrays)
    with pytest.raises(ss.UserError, match=rf"wrong\.npz.*{message}"):
        score(tmp_path / "fake.npz", tmp_path / "wrong.npz")


def test_no_image_is_skipped_or_resized_unasked(colours, tiny_shards, tmp_path):
    folder = folder_of([*pixels(5), *pixels(1, shape=(20, 20))], tmp_path / "mixed")
    with pytest.raises(ss.UserError, match=r"005\.png differs in size.*--size"):
        score(folder, tiny_shards)
    assert score(folder, tiny_shards, "--size", 8).shape == (3, 8, 8)
    (folder / "003.png").write_bytes(b"not a picture")
    with pytest.raises(ss.UserError, match=r"003\.png"):
        score(folder, tiny_shards, "--size", 8)


def test_a_batch_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "large.npz", np.zeros((400, 256, 256, 3), np.uint8))
    tracemalloc.start()
    images = ImageSet(tmp_path / "large.npz")
    assert sum(len(images.images(index)[0]) for index in torch.arange(400).split(8)) == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 256 * 256 * 3 / 8
