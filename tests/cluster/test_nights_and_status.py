"""`nightly --now` and `status` on runs with long histories, side evaluations and damaged files."""

import json
import os
import re
import shutil
import time
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import typer

import scoresteer as ss
from scoresteer.files import link_tree
from scoresteer.networks import checkpoints
from scoresteer.records.result import Result
from scoresteer.records.reward_checks import FOLDER, Check
from scoresteer.records.run import Run
from tests.cluster.test_nightly_and_wandb import night
from tests.support import cli


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("scoresteer.jobs.nightly.write_report", lambda run: None)


def add_result(run, like, step=12, shift=0.0, model=None, **protocol):
    """Writes a copy of the result `like`, with its distances shifted and these changes."""
    result = like.model_copy(deep=True, update={"step": step, "model": model, "updated": time.time()})
    result.protocol = result.protocol.model_copy(update=protocol)
    for cell in result.cells:
        cell.distance += shift
    (run.evaluations / f"{result.name}.json").write_text(result.model_dump_json())


def add_scored(run, step, shift=0.0):
    """Adds a checkpoint that has its result already."""
    link_tree(run.checkpoint(12), run.checkpoint(step))
    add_result(run, next(result for result in run.results() if result.step == 12), step, shift)


def copies(run, folder, *names):
    return [Run(shutil.copytree(run.path, folder / name)) for name in names]


def test_a_night_reads_each_result_a_few_times_and_loads_one_checkpoint(run_copy, monkeypatch):
    for step in range(13, 43):
        add_scored(run_copy, step)
    night(run_copy)
    results_read, loaded = [], []
    read_result, read_checkpoint = Result.read, checkpoints.read
    monkeypatch.setattr(Result, "read", lambda path: results_read.append(path) or read_result(path))
    monkeypatch.setattr(
        checkpoints, "read", lambda path, needs: loaded.append(path) or read_checkpoint(path, needs)
    )
    assert night(run_copy) == []
    assert len(results_read) <= 2 * len(run_copy.checkpoints()) and len(loaded) == 1


@pytest.mark.parametrize("damage", [lambda text: text[:200], lambda text: "", lambda text: '[{"a": 1}]'])
def test_a_damaged_history_is_made_again_without_its_alerts(run_copy, damage):
    add_scored(run_copy, 14, shift=1e6)
    with pytest.raises(typer.Exit):
        night(run_copy)
    path = run_copy.nightly / "history.json"
    before = json.loads(path.read_text())
    path.write_text(damage(path.read_text()))
    assert "history.json is damaged" in cli("status", run_copy.path)
    add_scored(run_copy, 16)
    assert [entry["step"] for entry in night(run_copy)] == [16]
    after = json.loads(path.read_text())
    assert [entry | {"night": ""} for entry in after[:-1]] == [entry | {"night": ""} for entry in before]


def test_a_stray_file_among_the_pinned_is_left_alone(run_copy):
    (stray := run_copy.nightly / "pinned" / ".nfs0000000012ab").parent.mkdir(parents=True)
    stray.touch()
    assert [entry["step"] for entry in night(run_copy)] == list(run_copy.checkpoints()) and stray.exists()


def test_another_models_result_raises_no_alert(run_copy):
    add_result(run_copy, run_copy.results()[-1], step=7, shift=-1e6, model="another")
    assert [entry["step"] for entry in night(run_copy)] == list(run_copy.checkpoints())


def test_status_shows_a_regression_and_the_recovery(run_copy):
    add_scored(run_copy, 14, shift=1e6)
    with pytest.raises(typer.Exit):
        night(run_copy)
    assert re.search(r"^REGRESSION .* at step 14, from .* at step \d+$", cli("status", run_copy.path), re.M)
    add_scored(run_copy, 16)
    night(run_copy)
    regression = json.loads(cli("status", run_copy.path, "--json"))["regression"]
    assert (regression["step"], regression["recovered_at"]) == (14, 16)


def test_status_shows_the_age_of_its_figures_and_no_speed_for_a_silent_job(run_copy):
    run_copy.update_status(state="running", images_per_second=1234.0, seconds_left=60)
    with run_copy.locked("train"):
        assert re.search(
            r"^state +running\n.* ago\n(.|\n)*1,234 images/s", cli("status", run_copy.path), re.M
        )
        written = run_copy.status.stat().st_mtime
        os.utime(run_copy.status, (written - 7200, written - 7200))
        text = cli("status", run_copy.path)
        shown = json.loads(cli("status", run_copy.path, "--json"))
    assert re.search(r"^state +silent.*\nupdated +2:\d\d:\d\d ago$", text, re.M)
    assert "images/s" not in text and "time left" not in text
    assert shown["state"] == "silent" and shown["age_seconds"] >= 7200
    assert shown["images_per_second"] is None and shown["seconds_left"] is None


def test_a_night_that_falls_behind_has_the_newest_and_alerts_once_when_it_catches_up(run_copy, monkeypatch):
    night(run_copy)
    mirror = Mock()
    monkeypatch.setattr("scoresteer.jobs.nightly.mirrored", lambda *_: nullcontext([mirror]))
    monkeypatch.setattr("scoresteer.jobs.nightly.log_grid", lambda *_: None)
    add_scored(run_copy, 20)
    assert [(entry["step"], entry["regression"]) for entry in night(run_copy)] == [(20, None)]

    for step in (16, 14):  # the earlier steps get their turn, and prove far better
        add_scored(run_copy, step, shift=-1e6 * (18 - step))
        with pytest.raises(typer.Exit):
            night(run_copy)
    assert [call.args[0] for call in mirror.alert.call_args_list] == [
        f"Regression at step {n}" for n in (20, 16)
    ]
    assert [call.args[1] for call in mirror.log_metrics.call_args_list] == [20, 16, 14]
    assert mirror.summarise.call_args.args[0] == mirror.log_metrics.call_args_list[0].args[0]
    regression = json.loads(cli("status", run_copy.path, "--json"))["regression"]
    assert (regression["step"], regression["recovered_at"]) == (20, None) and night(run_copy) == []


def test_status_shows_reward_hacking(run_copy):
    same = {"n": 8, "features": "classifier", "against": "real images", "agreement": None, "rows": []}
    (folder := run_copy.path / FOLDER).mkdir()
    for step, diversity in [(0, 1.0), (6, 0.9), (12, 0.1)]:
        assert "HACKING" not in cli("status", run_copy.path)
        check = Check(step=step, reward=step, reward_std=1, kl=1, diversity=diversity, distance=1, **same)
        check.file(folder, "json").write_text(check.model_dump_json())
    assert re.search(r"REWARD HACKING .* step 6$", cli("status", run_copy.path), re.M)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.json", ""),
        ("run.json", "{}"),
        ("run.json", '{"format_version": 99, "id": "a"}'),
        ("status.json", ""),
        ("status.json", '{"step": "x"}'),
        ("rewards/step-00000000.json", "{"),
    ],
)
def test_one_damaged_run_fails_no_other(tiny_run, tmp_path, name, text):
    damaged, sound = copies(tiny_run, tmp_path, "a", "b")
    (damaged.path / name).parent.mkdir(exist_ok=True)
    (damaged.path / name).write_text(text)
    assert "finished" in cli("status", tmp_path).partition(str(sound.path))[2]
    try:
        cli("nightly", tmp_path, "--now")
    except ss.UserError as error:
        assert str(damaged.path) in str(error)
    assert (sound.nightly / "history.json").exists()


def rankings(folder):
    """Returns the names in each ranking, and those in none."""
    parts = cli("status", folder).split("\n\n")
    tables = [re.findall(r"/(\w+)$", part, re.M) for part in parts if part.startswith("Ranked by")]
    return tables, [part.strip().rpartition("/")[2] for part in parts if part.startswith("Not ranked")]


@pytest.mark.parametrize("side", [{"n": 4}, {"reference": "other data"}, {"model": "another"}, {"n": 500}])
def test_a_side_evaluation_leaves_the_ranking_as_it_was(tiny_run, tmp_path, side):
    first, second = copies(tiny_run, tmp_path, "a", "b")
    like = tiny_run.results()[-1]
    add_result(second, like, shift=1)
    add_result(second, like, shift=-1e3, **side)
    assert rankings(tmp_path) == ([["a", "b"]], [])
    best = json.loads(cli("status", second.path, "--json"))["best"]
    assert best["distance"] == like.best.distance + (-1e3 if side == {"n": 500} else 1)
    if side == {"n": 500}:
        add_result(first, like, n=500)
        assert rankings(tmp_path) == ([["b", "a"]], [])


def test_results_of_other_class_shares_are_ranked_apart(tiny_run, tmp_path):
    like = tiny_run.results()[-1]
    runs = copies(tiny_run, tmp_path, "a", "b", "c")
    for run, shares in zip(runs, ["reference", "reference", "equal"], strict=True):
        for path in run.evaluations.glob("*.json"):
            path.unlink()
        add_result(run, like, shares=shares)
    assert rankings(tmp_path) == ([["a", "b"]], ["c"])
