import json
import re
import shutil

import pytest
import torch
import typer
import wandb

import scoresteer as ss
from scoresteer.evaluation.grid import Grid
from scoresteer.files import remove
from scoresteer.jobs.nightly import regression
from scoresteer.launch.cli.dashboard import workspace
from tests.support import (
    assert_identical,
    cli,
    latest_result,
    read_checkpoint,
    train,
    wandb_records,
    write_checkpoint,
)


def night(run):
    return json.loads(cli("nightly", run.path, "--now", "--json"))


def test_each_checkpoint_is_scored_once_even_if_pruned_meanwhile(run_copy, monkeypatch):
    scored, add_cell = [], Grid._add_cell

    def prune_and_score(grid, result, *arguments):
        scored.append(result.step)
        remove(run_copy.checkpoint(8))
        return add_cell(grid, result, *arguments)

    monkeypatch.setattr(Grid, "_add_cell", prune_and_score)
    for path in run_copy.evaluations.glob("step-00000006-*.json"):
        path.unlink()
    assert [entry["step"] for entry in night(run_copy)] == [6, 8, 12]
    assert night(run_copy) == [] and scored == [8, 8, 6, 6]  # training scored step 12
    assert len(json.loads((run_copy.nightly / "history.json").read_text())) == 3
    assert not list(run_copy.nightly.glob("pinned/*"))


def test_a_bad_checkpoint_costs_no_other_its_score_and_a_pruned_best_comes_back(run_copy, monkeypatch):
    for step, bias in [(6, torch.nan), (12, -9.0)]:
        saved = read_checkpoint(run_copy.checkpoint(step))
        saved["ema"]["network.head.bias"].fill_(bias)
        write_checkpoint(run_copy.checkpoint(step), saved)
    shutil.rmtree(run_copy.evaluations)
    make = Grid.__init__
    monkeypatch.setattr(Grid, "__init__", lambda *a: (remove(run_copy.checkpoint(8)), make(*a))[1])
    with pytest.raises(ss.UserError, match=r"step 6: .*NaN"):
        night(run_copy)
    assert [result.step for result in run_copy.results()] == [8, 12] and 8 in run_copy.checkpoints()


def test_a_regression_must_exceed_the_noise(tiny_run):
    def result(distance):
        original = latest_result(tiny_run)
        return original.model_copy(
            update={"cells": [original.best.model_copy(update={"distance": distance, "distance_error": 1})]}
        )

    earlier = [result(20), result(10), result(12)]
    assert regression(result(14), earlier, 3) is None and regression(result(14.5), earlier, 3) is earlier[1]


def logged(records):
    """The history rows of an offline run, as dicts."""
    return [record["history"]["item"] for record in records if "history" in record]


@pytest.fixture(scope="module")
def mirrored(tiny_shards, tmp_path_factory):
    """A run that was extended once and then got worse, with the records of its three W&B jobs."""
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("home")
        for name in (
            "WANDB_MODE",
            "WANDB_API_KEY",
            "WANDB_IDENTITY_TOKEN_FILE",
        ):  # no login: offline by itself
            patch.delenv(name, raising=False)
        for name, value in {
            "NETRC": home / "netrc",
            "WANDB_CONFIG_DIR": home,
            "WANDB_BASE_URL": "http://127.0.0.1:1",
        }.items():
            patch.setenv(name, str(value))
        plain = "model.transformer={local: false, skip: false}"  # so that the head's bias is the output's
        for steps in (6, 12):
            keys = "wandb.mode=auto", f"trainer.max_steps={steps}", "nightly.n=90", "loss.times.mean=0"
            run = train(tiny_shards, home / "run", plain, *keys)
        broken = read_checkpoint(run.checkpoint(12))
        broken["ema"]["network.head.bias"] = torch.full_like(broken["ema"]["network.head.bias"], -9)
        write_checkpoint(run.checkpoint(14), broken | {"step": 14})
        with pytest.raises(typer.Exit) as stop:
            night(run)
        assert stop.value.exit_code == 3 and night(run) == []
    folders = sorted(run.path.glob("wandb/offline-run-*"))
    return run, folders, [wandb_records(folder) for folder in folders]


pytestmark = pytest.mark.xdist_group("wandb")


def test_one_run_id_for_life_and_nightly_in_its_group(mirrored):
    run, _, jobs = mirrored
    first, second, nightly = (
        next(record["run"] for record in records if "run" in record) for records in jobs
    )
    assert first["run_id"] == second["run_id"] == run.describe()["id"] != nightly["run_id"]
    assert first["run_group"] == second["run_group"] == nightly["run_group"]
    assert "optimizer" in second["config"]["update"]
    assert [r["alert"]["title"] for r in jobs[2] if "alert" in r] == ["Regression at step 14"]
    assert {row["trainer/global_step"] for row in logged(jobs[2])} == set(run.checkpoints())


def test_wandb_has_the_run_folders_curves_tables_and_images(mirrored):
    run, folders, jobs = mirrored
    rows = logged(jobs[0]) + logged(jobs[1])
    for line in run.history():
        figures = {key: value for key, value in line.items() if key != "step"} | {
            "trainer/global_step": line["step"]
        }
        assert any({key: row.get(key) for key in figures} == pytest.approx(figures) for row in rows)
    result = next(result for result in run.results() if (result.step, result.protocol.n) == (12, 13))
    tables = [
        json.loads(path.read_text())["data"] for path in folders[1].glob("files/media/table/eval/grid_*")
    ]
    assert [[c.scale, c.distance] for c in result.cells] in [[row[:2] for row in table] for table in tables]
    images = {path.read_bytes() for path in folders[1].glob("files/media/images/**/*.png")}
    assert images >= {result.sheet(run.evaluations, cell.point).read_bytes() for cell in result.cells}


def test_every_panel_of_the_dashboard_finds_its_data(mirrored):
    keys = {key.partition("._")[0] for row in logged(mirrored[2][1]) for key in row}
    view = workspace("team", "project")
    panels = [panel for section in view.sections if section.name != "Reward" for panel in section.panels]
    patterns = [panel.metric_regex for panel in panels if getattr(panel, "metric_regex", None)]
    assert len(patterns) == 9 and all(any(re.search(pattern, key) for key in keys) for pattern in patterns)
    spec = view._to_model().model_dump_json(by_alias=True)
    assert all(name in spec and name in keys for name in ("eval/trade_off_table", "eval/samples"))


@pytest.mark.parametrize("broken", ["init", "Run.log", "Table"])
def test_a_wandb_failure_does_not_stop_training(tiny_shards, tiny_run, tmp_path, monkeypatch, caplog, broken):
    def fail(*arguments, **options):
        raise wandb.Error("out of order")

    monkeypatch.setattr("scoresteer.callbacks.wandb._reported", set())
    monkeypatch.setattr(f"wandb.{broken}", fail)
    assert_identical(train(tiny_shards, tmp_path, "wandb.mode=offline"), tiny_run)
    assert "out of order" in caplog.text
