"""Grids over steps, intervals and averages, and searches of them."""

import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn

import scoresteer as ss
from scoresteer.evaluation.grid import Grid
from scoresteer.files import remove
from scoresteer.models.loading import open_model
from scoresteer.optim.ema import EMA, exponent
from scoresteer.records.cells import Point
from scoresteer.records.display.words import verdict
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep
from tests.support import cli, latest_result, read_checkpoint, train, write_checkpoint


def evaluate(run, *options):
    return Result(**json.loads(cli("evaluate", run.path, "--json", *options)))


def sample(model, out, *options):
    return json.loads(cli("sample", model, "--out", out, "--n", 3, "--json", *options))


def test_the_other_averages_have_their_own_lengths():
    """A weight equal to the step averages to T (gamma + 1) / (gamma + 2)."""
    layer = nn.Linear(1, 1, bias=False)
    average = EMA(layer, 0.05, (0.02, 0.15))
    average.start()
    for step in range(1, 4097):
        layer.weight.data.fill_(step)
        average.update(step)
    for length in (0.02, 0.05, 0.15):
        gamma = exponent(length)
        assert average.model(length).weight.item() == pytest.approx(4096 * (gamma + 1) / (gamma + 2), abs=9)


def test_a_checkpoint_with_one_average_resumes_into_several(tiny_shards, run_copy):
    remove(run_copy.checkpoint(12))
    whole = read_checkpoint(run_copy.checkpoint(8))
    write_checkpoint(run_copy.checkpoint(8), {k: v for k, v in whole.items() if k != "averages"})
    with pytest.raises(ss.UserError, match=r"no EMA of length 0.15. Choose from: 0.05\."):
        ss.load(run_copy.path, ema=0.15)
    train(tiny_shards, run_copy.path, "ema.others=[0.15, 0.2]")
    assert set(read_checkpoint(run_copy.checkpoint(12))["averages"]) == {0.15, 0.2}


def test_a_resume_restores_every_average(tiny_shards, tiny_run, run_copy):
    remove(run_copy.checkpoint(12))
    train(tiny_shards, run_copy.path)
    resumed, straight = (read_checkpoint(run.checkpoint(12))["averages"] for run in (run_copy, tiny_run))
    assert len(straight) == 2
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_each_cell_equals_a_grid_of_its_own_and_sample_takes_the_winner(run_copy, tmp_path):
    axes = "--steps", "1,3", "--interval", "all", "--interval", "0.3,5", "--ema", "0.02,0.15"
    shutil.rmtree(run_copy.evaluations)
    result = evaluate(run_copy, *axes)
    assert len({cell.distance for cell in result.cells}) >= 10
    assert len(result.cells) == 12  # scale 1 has no interval
    alone = evaluate(
        run_copy, "--scales", 3, "--steps", 3, "--interval", "0.3,5", "--ema", 0.15, "--out", tmp_path
    )
    cells = {cell.point: cell for cell in result.cells}
    assert alone.best.distance == cells[Point(3, 1, 3, (0.3, 5), 0.15)].distance

    drawn = sample(run_copy.path, tmp_path / "best")
    assert drawn["cell"] == result.best.name
    assert (drawn["scale"], drawn["steps"], drawn["ema"]) == (
        result.best.scale,
        result.best.steps,
        result.best.ema,
    )
    held = min((c for c in result.cells if (c.scale, c.ema) == (3, 0.15)), key=lambda cell: cell.distance)
    assert sample(run_copy.path, tmp_path / "held", "--scale", 3, "--ema", 0.15)["cell"] == held.name


def test_a_later_grid_moves_sample_only_by_beating_what_it_used(tiny_run):
    opened = open_model(tiny_run.path, None, torch.device("cpu"))
    sweep, first = opened.sweep(opened.config.evaluation), latest_result(tiny_run)

    def choice(margin, n=13, **fixed):
        changes = {"scale": 7, "steps": 9, "ema": 0.15, "distance": first.best.distance + margin}
        protocol = first.protocol.model_copy(update={"axes": {"steps": [9], "ema": [0.15]}, "n": n})
        later = first.model_copy(
            update={
                "protocol": protocol,
                "cells": [first.best.model_copy(update=changes)],
                "updated": first.updated + 1,
            }
        )
        return replace(opened, stored=replace(opened.stored, results=[first, later])).winner(sweep, fixed)

    assert choice(1) == choice(-1, n=500) == {"scale": first.best.scale, "strength": 1}
    assert choice(-1) == choice(1, ema=0.15) == {"scale": 7, "strength": 1, "steps": 9, "ema": 0.15}


def test_training_scores_the_averages_that_its_checkpoints_hold(tiny_shards, tmp_path):
    run = train(tiny_shards, tmp_path / "run", "trainer.max_steps=4", "evaluation.ema_lengths=all")
    during, after = latest_result(run), evaluate(run, "--out", tmp_path / "again")
    assert {cell.ema for cell in during.cells} == {0.02, 0.05, 0.15}
    assert [c.distance for c in after.cells] == pytest.approx([c.distance for c in during.cells], rel=1e-4)
    with pytest.raises(ss.UserError, match=r"no EMA of length 0\.1"):
        train(tiny_shards, tmp_path / "wrong", "evaluation.ema_lengths=[0.1]")
    assert not list(tmp_path.glob("wrong/checkpoints/*"))


def test_load_and_export_pick_a_length(tiny_run, tmp_path):
    stored = read_checkpoint(tiny_run.checkpoint(12))
    assert not torch.equal(stored["ema"]["network.head.bias"], stored["averages"][0.15]["network.head.bias"])
    torch.testing.assert_close(ss.load(tiny_run.path, ema=0.15).state_dict(), stored["averages"][0.15])
    cli("export", tiny_run.path, "--out", tmp_path / "export", "--ema", 0.15)
    exported = safetensors.torch.load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, stored["averages"][0.15])
    assert json.loads((tmp_path / "export" / "scoresteer.json").read_text())["results"] == []  # of 0.05
    assert sample(tmp_path / "export", tmp_path / "samples")["ema"] == 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ema", "0.1"], "Choose from: 0.02, 0.05, 0.15"),
        (["--ema", "long"], "ema_lengths"),
        (["--interval", "5"], "two noise levels"),
        (["--steps", "0,4"], "step_counts"),
        (["--interval", "all", "--interval", "5,1"], "lower noise level first"),
        (
            ["--scales", ",".join(map(str, range(99))), "--steps", ",".join(map(str, range(1, 20)))],
            "1,000 cells",
        ),
    ],
)
def test_wrong_axes_are_refused(tiny_run, tmp_path, options, message):
    with pytest.raises(ss.UserError, match=message):
        cli("evaluate", tiny_run.path, "--out", tmp_path, *options)


class Tinted:
    """Real images with noise, and a tint that vanishes at scale 3. It counts what it is asked for."""

    def __init__(self, tiny_shards, tiny_run, tint=0.2, **settings):
        self.settings = Evaluation(features="classifier", batch_size=200, **settings)
        self.grid = Grid(ss.ShardDataModule(tiny_shards), self.settings, torch.device("cpu"))
        self.sweep = replace(
            cfg_sweep(ss.load(tiny_run.path), self.settings), generate=self.generate, reusable=True
        )
        images, labels = self.grid.data.images(torch.arange(72))
        self.images = torch.stack([images[labels == k][:20] for k in range(3)]) / 127.5 - 1
        self.tint, self.asked, self.patience = tint, [], float("inf")

    def generate(self, scale, index, labels):
        if len(self.asked) >= self.patience:
            raise KeyboardInterrupt
        self.asked += [(scale, i) for i in index.tolist()]
        noise = ss.diffusion.Randomness.of(0, index).normal((3, 8, 12))
        return self.images[labels, index // 3 % 20] + 0.1 * noise + self.tint * (scale - 3)

    def __call__(self, folder):
        return self.grid(self.sweep, folder)


def test_a_search_finds_the_grids_winner_and_draws_no_sample_twice(tiny_shards, tiny_run, tmp_path):
    full = Tinted(tiny_shards, tiny_run, n=840, scales=range(7))(tmp_path)
    search = Tinted(tiny_shards, tiny_run, n=840, scales=range(7), search=True)
    search.patience = 7 * 105  # it is stopped once, after its first round
    with pytest.raises(KeyboardInterrupt):
        search(tmp_path)
    search.patience = float("inf")
    found = search(tmp_path)
    assert (
        len(set(search.asked))
        == len(search.asked)
        == sum(c.dropped_at or 840 for c in found.cells)
        < 840 * 7 / 3
    )
    assert found.complete and found.best.scale == full.best.scale == 3 and found.protocol != full.protocol
    assert found.best.figures == {k: pytest.approx(v, rel=1e-4) for k, v in full.best.figures.items()}
    for early, whole in zip(found.cells, full.cells, strict=True):
        assert abs(found.gap(early)[0] - full.gap(whole)[0]) <= 2 * found.gap(early)[1]
    assert not list(tmp_path.glob("*/draws")) and search(tmp_path) == found


def test_the_verdict_tells_a_win_from_a_tie(tiny_shards, tiny_run, tmp_path):
    clear = Tinted(tiny_shards, tiny_run, n=90, scales=[1, 3])(tmp_path / "clear")
    assert not clear.ties and "beats every other cell" in verdict(clear) and "highest scale" in verdict(clear)
    assert clear.cells[0].versus_best.keys() == clear.best.figures.keys() == clear.best.ci95.keys()
    equal = Tinted(tiny_shards, tiny_run, tint=0, n=90, scales=[1, 3])(tmp_path / "equal")
    assert equal.ties == ["3"] and "cannot tell it from scale 3" in verdict(equal)


def test_cells_of_separate_jobs_are_paired(tiny_shards, tiny_run, tmp_path):
    together = Tinted(tiny_shards, tiny_run, n=90, scales=[2, 3])(tmp_path / "together")
    Tinted(tiny_shards, tiny_run, n=90, scales=[2])(tmp_path / "apart")
    apart = Tinted(tiny_shards, tiny_run, n=90, scales=[3])(tmp_path / "apart")
    assert apart.cells[0].versus_best == together.cells[0].versus_best != {}


def test_nightly_can_search(run_copy):
    entries = json.loads(cli("nightly", run_copy.path, "--now", "--search", "--json"))
    assert [entry["step"] for entry in entries] == list(run_copy.checkpoints())
    assert sum(result.protocol.search for result in run_copy.results()) == len(entries)
