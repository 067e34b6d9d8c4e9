"""Data whose classes are unequal, or outnumber the samples."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import scoresteer as ss
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.reference import Reference
from scoresteer.evaluation.requests import requests
from scoresteer.records.figures import Z95
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep
from tests.support import cli, train

LONG_TAIL = [400, 200, 120, 80, 60, 40, 25, 25, 25, 25]


class Brightness(Features):
    """The mean pixel of an image's upper and lower half."""

    name = "inception"

    def __init__(self, weights):
        super().__init__()
        self.one = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        features = images.float().flatten(1).unflatten(1, (2, -1)).mean(2)
        return features, features[:, :0]


def packed(folder, labels, brightness):
    images = np.random.default_rng(0).normal(brightness[:, None, None], 10, (len(labels), 8, 8))
    np.savez(folder / "data.npz", images=images.clip(0, 255).astype(np.uint8), labels=labels)
    ss.pack(folder / "data.npz", folder / "shards", workers=0)
    return folder / "shards"


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    """900 dark images and 100 bright ones."""
    labels = (np.arange(1000) % 10 == 0).astype(int)
    return packed(tmp_path_factory.mktemp("unequal"), labels, 60 + 130 * labels)


def test_the_conditions_of_real_samples_are_asked_for_without_reading_an_image(tmp_path, monkeypatch):
    labels = np.arange(20) % 3
    np.savez(tmp_path / "a.npz", images=np.zeros((20, 4, 4), np.uint8), labels=labels, vectors=labels)
    ss.pack(tmp_path / "a.npz", tmp_path / "shards", workers=0)
    data = ss.ShardDataModule(tmp_path / "shards")
    monkeypatch.delattr(ss.ShardDataModule, "images")
    asked = requests(data, ("label", "vector"), 12)
    assert asked.labels.tolist() == asked.condition(torch.arange(12))["vector"][:, 0].tolist()


def score_perfect_model(shards, folder, monkeypatch, classes=None, **settings):
    """Run the grid on a model that draws each class exactly, and at scale 0 draws the first class."""
    monkeypatch.setattr("scoresteer.evaluation.features.Inception", Brightness)
    data = ss.ShardDataModule(shards)
    classes = classes or data.info.classes
    settings = Evaluation(scales=[0, 1], batch_size=500, **settings)
    levels = torch.tensor([60.0 + 130 * int(name) for name in classes])

    def generate(scale, index, labels):
        level = levels[labels] if scale else torch.full((len(index),), 60.0)
        noise = ss.diffusion.Randomness.of(1, index).normal((1, 8, 8))
        return (level[:, None, None, None] + 10 * noise) / 127.5 - 1

    model = ss.NetworkDenoiser(torch.nn.Linear(1, 1), (1, 8, 8), classes=classes)
    grid = Grid(data, settings, torch.device("cpu"))
    return grid(replace(cfg_sweep(model, settings), generate=generate), folder)


@pytest.mark.parametrize("settings", [{}, {"search": True}, {"reference_size": 40}])
def test_a_perfect_model_of_unequal_classes_scores_near_zero(unequal, tmp_path, monkeypatch, settings):
    result = score_perfect_model(unequal, tmp_path, monkeypatch, n=400, **settings)
    assert result.best.scale == 1 and result.best.distance < 5 < 1000 < result.cells[0].distance


def test_a_model_of_some_classes_is_compared_with_those_classes(unequal, tmp_path, monkeypatch):
    result = score_perfect_model(unequal, tmp_path, monkeypatch, classes=["1"], n=100)
    assert result.best.scale == 1 and result.best.distance < 5
    assert (result.protocol.reference_count, result.best.agreement) == (100, 1)


def test_fewer_samples_than_classes_spread_over_all_of_them(tmp_path):
    labels = np.arange(2400) // 2
    data = ss.ShardDataModule(packed(tmp_path, labels, 30 + labels / 6))
    asked = requests(data, ("label",), 100).labels
    assert len(asked.unique()) == 100
    assert (asked // 120).bincount().tolist() == pytest.approx([10] * 10, abs=1)


@pytest.mark.parametrize("seed", range(10))
def test_every_prefix_has_the_shares(seed):
    from scoresteer.evaluation.shares import proportional_order

    random = torch.Generator().manual_seed(seed)
    counts = (1000 * torch.rand(3 + 20 * seed, generator=random) ** 4).long()
    order = proportional_order(counts, 3000)
    for size in (100, 777, 3000):
        found = order[:size].bincount(minlength=len(counts))
        expected = size * counts / counts.sum()
        assert ((found - expected).abs() < 1 + len(counts) * counts / counts.sum() / 2).all()
        assert not found[counts == 0].any()


def test_unlabelled_images_are_asked_for_without_a_label(tmp_path):
    labels = np.repeat([0, 1, -1], [20, 10, 10])
    data = ss.ShardDataModule(packed(tmp_path, labels, 100 + 50 * labels))
    asked = requests(data, ("label",), 40).condition(torch.arange(40))
    assert sorted(asked.tolist()) == sorted(labels.tolist())


@pytest.mark.parametrize("counts", [LONG_TAIL, [300] + [2] * 350])
def test_intervals_keep_their_coverage(counts):
    """Rare classes vary the most here, and in the second case none of them is drawn twice."""
    from scoresteer.evaluation.shares import proportional_order

    counts = torch.tensor(counts)
    labels = proportional_order(counts, 300)
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(len(counts), 8, generator=random)
    spreads = 1 + (counts < 30)[:, None]

    def draw(labels):
        return centres[labels] + spreads[labels] * torch.randn(len(labels), 8, generator=random)

    real = draw(torch.repeat_interleave(50 * counts)).double()
    reference = Reference.of(real.mean(0), real.T.cov())
    samples = [draw(labels) + 0.4 for _ in range(300)]
    found = [reference.scores(x, x[:, :0], labels, False) for x in samples]
    values, errors = torch.tensor([(scores.distance, scores.distance_error) for scores in found]).T
    assert ((values - values.mean()).abs() <= Z95 * errors).float().mean() >= 0.92
    assert errors.mean() < 1.3 * values.std()


def test_sample_draws_the_shares_that_score_compares_with(unequal, tmp_path):
    run = train(unequal, tmp_path / "run", "evaluation={n: 40, scales: [1], every: 12}")
    cli("sample", run.path, "--out", tmp_path / "batch", "--n", 40, "--npz")
    assert np.bincount(np.load(tmp_path / "batch" / "samples.npz")["arr_1"]).tolist() == [36, 4]
    scored = json.loads(cli("score", tmp_path / "batch", run.path, "--json"))
    [cell] = run.results()[-1].cells
    assert (scored["distance"], scored["distance_error"]) == pytest.approx(
        (cell.distance, cell.distance_error), rel=1e-3
    )


def test_results_of_equal_classes_are_not_pooled_with_new_ones(run_copy, tmp_path):
    path = sorted(run_copy.evaluations.glob("step-*.json"))[-1]
    stored = json.loads(path.read_bytes())
    stored["protocol"].pop("shares", None)
    stored["cells"] = [stored["cells"][0] | {"scale": 7, "distance": 0}]
    old = Result(**stored | {"scales": [7], "format_version": 2})
    assert old.name != path.stem
    (run_copy.evaluations / f"{old.name}.json").write_text(old.model_dump_json())
    assert (
        json.loads(cli("sample", run_copy.path, "--out", tmp_path / "out", "--n", 1, "--json"))["scale"] != 7
    )


def test_sample_never_takes_a_scale_that_ignores_the_label(run_copy, tmp_path):
    path = sorted(run_copy.evaluations.glob("step-*.json"))[-1]
    stored = json.loads(path.read_bytes())
    stored["cells"].append(stored["cells"][0] | {"scale": 0, "distance": 0})
    path.write_text(json.dumps(stored))
    drawn = cli("sample", run_copy.path, "--out", tmp_path / "out", "--n", 1, "--label", "blue", "--json")
    assert json.loads(drawn)["scale"] in (1, 3)
