import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import scoresteer as ss
from scoresteer.evaluation.grid import Grid
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep
from tests.support import CLASSES, cli, latest_result, own_trainer, train

SETTINGS = Evaluation(features="classifier", n=72, scales=[0, 1], batch_size=16)


def figures(result):
    return [value for cell in result.cells for value in (cell.distance, cell.score, cell.agreement)]


@pytest.fixture
def grid(tiny_shards):
    return Grid(ss.ShardDataModule(tiny_shards), SETTINGS, torch.device("cpu"))


def test_a_perfect_generator_wins_from_exactly_n_requests(grid, tiny_run, tmp_path):
    images, labels = grid.data.images(torch.arange(72))
    by_class, asked = [images[labels == k] / 127.5 - 1 for k in range(3)], {0: [], 1: []}

    def generate(scale, index, wanted):  # scale 0 gives the wrong class
        asked[scale] += zip(index.tolist(), wanted.tolist(), strict=True)
        chosen = (wanted if scale else 0 * wanted).tolist()
        return torch.stack(
            [by_class[k][i // 3 % len(by_class[k])] for i, k in zip(index, chosen, strict=True)]
        )

    result = grid(replace(cfg_sweep(ss.load(tiny_run.path), SETTINGS), generate=generate), tmp_path)
    assert asked[0] == asked[1] and [i for i, _ in asked[0]] == list(range(72))
    assert sorted(label for _, label in asked[0]) == sorted(labels.tolist())
    collapsed, perfect = result.cells
    assert result.best is perfect and perfect.distance < 0.02 * collapsed.distance
    assert (collapsed.agreement, perfect.agreement) == pytest.approx((len(by_class[0]) / 72, 1))
    assert collapsed.score == pytest.approx(1, abs=0.01) and perfect.score > 2
    sheet = np.asarray(Image.open(result.sheet(tmp_path, perfect.point)))
    assert sheet.reshape(3, -1, 3).mean(1).argmax(1).tolist() == [0, 1, 2] and result.rows == CLASSES


def test_cells_are_kept_only_for_the_same_weights(grid, tiny_run, tmp_path):
    def scored(step):
        return grid(replace(cfg_sweep(ss.load(tiny_run.path, step=step), SETTINGS), reusable=True), tmp_path)

    first = scored(8)
    assert scored(8) == first
    assert figures(scored(12)) != figures(first)


def test_evaluate_agrees_with_the_callback_at_any_batch_size(tiny_run, tmp_path):
    result = Result(
        **json.loads(cli("evaluate", tiny_run.path, "--out", tmp_path, "--batch-size", 5, "--json"))
    )
    assert result.protocol == latest_result(tiny_run).protocol and "scale - 1" in result.convention
    assert figures(result) == pytest.approx(figures(latest_result(tiny_run)), rel=1e-4)


def test_an_export_is_scored_against_the_data_that_is_given(tiny_shards, tiny_run, tmp_path):
    cli("export", tiny_run.path, "--out", tmp_path / "export")
    with pytest.raises(ss.UserError, match="give --data"):
        cli("evaluate", tmp_path / "export", "--out", tmp_path)
    result = Result(
        **json.loads(cli("evaluate", tmp_path / "export", "--out", tmp_path, "--data", tiny_shards, "--json"))
    )
    assert figures(result) == pytest.approx(figures(latest_result(tiny_run)), rel=1e-4)


def test_only_inception_figures_are_called_fid(run_copy):
    table = cli("evaluate", run_copy.path, "--scales", "1,2")
    assert "classifier distance" in table and "← best" in table and "FID" not in table
    assert [cell.scale for cell in latest_result(run_copy).cells] == [1, 2, 3]


def test_missing_features_stop_the_job_before_it_trains(tiny_shards, tmp_path):
    with pytest.raises(ss.UserError, match=r"Inception weights from .*absent\.pth"):
        train(
            tiny_shards,
            tmp_path / "run",
            "evaluation.features=inception",
            f"evaluation.weights={tmp_path}/absent.pth",
        )
    assert not (tmp_path / "run").exists()


def test_the_report_stands_alone_and_keeps_names_as_text(tiny_run):
    page = tiny_run.report.read_text()
    assert "&lt;b&gt;red&lt;/b&gt;" in page and "<b>" not in page
    assert page.count("<img") == page.count('src="data:image/') == 7  # five plots, two sheets
    assert f"the best scale is {latest_result(tiny_run).best.scale:g}" in page


def test_data_module_and_callback_under_a_trainer_of_ones_own(tiny_shards, tmp_path):
    def fit(**classes):
        network = ss.networks.UNet((3, 8, 12), widths=[16], blocks=1, label=3)
        callback = ss.GuidanceGrid(tmp_path, features="classifier", n=6, steps=1, scales=[1, 2], every=2)
        trainer = own_trainer(max_steps=3, callbacks=[callback])
        trainer.fit(ss.ConditionalDSM(ss.NetworkDenoiser(network, (3, 8, 12), **classes)), datamodule=data)

    data = ss.ShardDataModule(tiny_shards, batch_size=4)
    with pytest.raises(ss.UserError, match="classes="):
        fit()
    fit(classes=data.info.classes)
    results = [Result.read(path) for path in sorted(tmp_path.glob("*.json"))]
    assert [(result.step, len(result.cells)) for result in results] == [(2, 2), (3, 2)]
