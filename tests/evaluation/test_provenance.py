"""A figure belongs to the model, data and code that made it, and stays out of the way of others."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import scoresteer as ss
from scoresteer.diffusion import Guided
from scoresteer.evaluation.grid import Grid
from scoresteer.records.figures import Scores
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import cfg_sweep, guided_by
from tests.support import CLASSES, COMMAND, cli, default_scale, spawn, train


def evaluate(*arguments):
    return json.loads(cli("evaluate", *arguments, "--json"))


def distances(result):
    return [cell["distance"] for cell in result["cells"]]


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    images = np.random.default_rng(1).integers(0, 256, (30, 8, 12, 3), np.uint8)
    np.savez(folder / "arrays.npz", images=images, labels=np.arange(30) % 3)
    ss.pack(folder / "arrays.npz", folder / "shards", classes=CLASSES, workers=0)
    return folder / "shards"


def test_another_models_result_does_not_become_the_runs(tiny_shards, run_copy, tmp_path):
    other = train(tiny_shards, tmp_path / "other", "seed=1", "evaluation.every=0")
    before = {path: path.read_bytes() for path in run_copy.evaluations.glob("step-*.json")}
    foreign = evaluate(other.path, "--out", run_copy.path, "--scales", "2")
    assert before == {path: path.read_bytes() for path in before}
    assert default_scale(run_copy.path, tmp_path / "samples") != 2
    cli("export", run_copy.path, "--out", tmp_path / "export")
    exported = json.loads((tmp_path / "export" / "scoresteer.json").read_text())["results"]
    assert len(exported) == 1 and exported[0]["weights"] != foreign["weights"]
    assert re.findall("<h2>(.*?)Step", run_copy.report.read_text()) == ["", f"{other.path}. "]


def test_an_edited_guidance_rule_is_scored_again(tiny_shards, tiny_run, tmp_path):
    settings = Evaluation(features="classifier", n=6, scales=[1], steps=2)
    grid = Grid(ss.ShardDataModule(tiny_shards), settings, torch.device("cpu"))
    model = ss.load(tiny_run.path)

    def scored(factor):
        class Damped(Guided):
            def forward(self, x, t, condition=None):
                return factor * self.base(x, t, condition)

        generate = guided_by(lambda scale: Damped(model), settings)
        return grid(replace(cfg_sweep(model, settings), generate=generate), tmp_path).best.distance

    assert scored(1.0) != scored(0.5)


def test_a_reward_is_scored_again_when_a_module_that_it_imports_changes(tiny_run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "reward.py").write_text(
        "from taste import SIGN\ndef reward(x): return SIGN * x.mean((1, 2, 3))"
    )
    options = ["--method", "best-of-n", "--scales", 4, "--reward", f"{tmp_path}/reward.py:reward"]
    found = []
    for sign in (1, -1):
        (tmp_path / "taste.py").write_text(f"SIGN = {sign}")
        found.append(distances(evaluate(tiny_run.path, "--out", tmp_path / "out", *options)))
        del sys.modules["taste"]
    assert found[0] != found[1]


def test_other_data_moves_no_default(run_copy, other_shards, tmp_path):
    before = default_scale(run_copy.path, tmp_path / "before")
    evaluate(run_copy.path, "--data", other_shards, "--scales", 7, "--n", 20)
    assert default_scale(run_copy.path, tmp_path / "after") == before
    assert re.findall("<h2>(.*?)Step", run_copy.report.read_text()) == ["", "Against other data. "]
    cli("export", run_copy.path, "--out", tmp_path / "export")
    assert default_scale(tmp_path / "export", tmp_path / "exported") == before


def test_a_quick_evaluation_takes_over_neither_the_report_nor_the_default(run_copy, tmp_path):
    for path in run_copy.evaluations.glob("step-00000012*.json"):
        path.unlink()
    evaluate(run_copy.path, "--scales", 7, "--n", 4)
    assert default_scale(run_copy.path, tmp_path / "samples") != 7
    assert re.findall(r"(\d+) samples per cell", run_copy.report.read_text()) == ["13", "4"]


@pytest.mark.parametrize(
    "option", [("--sampler", "heun"), ("--steps", 5), ("--reference-size", 20), ("--n", 14)]
)
def test_a_grid_that_does_not_compare_moves_no_default(run_copy, tmp_path, option):
    before = default_scale(run_copy.path, tmp_path / "before")
    evaluate(run_copy.path, "--scales", 0.5, *option)
    assert default_scale(run_copy.path, tmp_path / "after") == before
    assert json.loads(cli("status", run_copy.path, "--json"))["best"]["scale"] == before


def test_a_larger_grid_that_tried_the_best_scale_counts(run_copy, tmp_path):
    before = default_scale(run_copy.path, tmp_path / "before")
    evaluate(run_copy.path, "--scales", f"{before},7", "--n", 14)
    [path] = [path for path in run_copy.evaluations.glob("*.json") if '"n": 14' in path.read_text()]
    stored = json.loads(path.read_text())
    stored["cells"][-1]["distance"] = 0
    path.write_text(json.dumps(stored))
    assert default_scale(run_copy.path, tmp_path / "after") == 7
    assert json.loads(cli("status", run_copy.path, "--json"))["best"]["scale"] == 7


def test_a_stack_of_adapters_finds_its_own_evaluation(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    job = ["trainer.max_steps=2", "evaluation.every=0", "wandb.mode=disabled", f"base={base}"]
    for seed in (0, 1):
        cli("train", "lora", "--out", tmp_path / f"lora{seed}", f"seed={seed}", *job)
    stack = ["--adapter", tmp_path / "lora0", "--adapter", tmp_path / "lora1"]
    evaluate(base, *stack, "--scales", 7, "--n", 4, "--steps", 2)
    assert default_scale(base, tmp_path / "stack", *stack, "--steps", 2) == 7
    assert default_scale(tmp_path / "lora0", tmp_path / "alone", "--steps", 2) == 1
    evaluate(tmp_path / "lora0", "--scales", 5, "--n", 4, "--steps", 2)
    assert default_scale(base, tmp_path / "on the base", *stack[:2], "--steps", 2) == 5


@pytest.mark.parametrize("name", ["report.html", "sheet.png", "samples.json"])
def test_a_file_of_the_users_own_is_never_overwritten(tiny_run, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ss.UserError, match=name):
        cli("evaluate" if name == "report.html" else "sample", tiny_run.path, "--out", tmp_path, "--n", 4)
    assert [path.name for path in tmp_path.iterdir()] == [name] and (tmp_path / name).read_text() == "mine"


def test_a_report_quotes_no_file_of_the_users_own(tiny_run, tmp_path):
    (tmp_path / "config.yaml").write_text("token: hunter2")
    (tmp_path / "metrics.jsonl").write_text("not ours\n")
    for _ in range(2):
        evaluate(tiny_run.path, "--out", tmp_path, "--n", 4)
    assert "hunter2" not in (tmp_path / "report.html").read_text()


def test_the_report_of_an_old_run_leaves_out_its_setup_lines(run_copy):
    identity = run_copy.describe()
    identity["config"]["slurm"]["setup"] = ["export TOKEN=hunter2"]
    run_copy.identity.write_text(json.dumps(identity))
    run_copy.config.write_text(json.dumps(identity["config"]))
    evaluate(run_copy.path)
    page = run_copy.report.read_text()
    assert "hunter2" not in page and "batch_size: 8" in page


def at_once(*commands):
    processes = [
        subprocess.Popen(
            [*COMMAND, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for command in commands
    ]
    errors = [process.communicate(timeout=600)[1] for process in processes]
    return [process.returncode for process in processes], "".join(errors)


def test_two_evaluations_at_once_keep_each_others_cells(tiny_run, tmp_path):
    command = ["evaluate", tiny_run.path, "--out", tmp_path, "--n", 100, "--steps", 10, "--batch-size", 4]
    statuses, errors = at_once([*command, "--scales", "1,2"], [*command, "--scales", "3,4"])
    assert statuses == [0, 0], errors
    [path] = tmp_path.glob("evaluations/*.json")
    assert [cell["scale"] for cell in json.loads(path.read_text())["cells"]] == [1, 2, 3, 4]


def test_a_second_sampling_into_one_folder_is_refused(tiny_run, tmp_path, monkeypatch):
    command = ["sample", tiny_run.path, "--out", tmp_path, "--n", 2]

    def interrupted(*arguments):
        assert "Another `sample` job" in spawn(*command, "--seed", 1, status=1).stderr
        return ss.sample(*arguments)

    monkeypatch.setattr("scoresteer.steering.sweep.sample", interrupted)
    cli(*command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "samples.json", "sheet.png"]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 8] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut, flip])
def test_damaged_caches_and_influences_are_made_again(tiny_run, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("SCORESTEER_CACHE", str(tmp_path / "cache"))
    whole = evaluate(tiny_run.path, "--out", tmp_path / "whole", "--scales", "1,2")
    evaluate(tiny_run.path, "--out", tmp_path / "out", "--scales", "1")
    files = [*tmp_path.glob("cache/*/*.safetensors"), *tmp_path.glob("out/evaluations/*/influences/*")]
    assert len(files) == 3
    for path in files:
        damage(path)
    again = evaluate(tiny_run.path, "--out", tmp_path / "out", "--scales", "2")
    for cell in (*again["cells"], *whole["cells"]):
        del cell["seconds"]
    assert (again["cells"], again["protocol"]) == (whole["cells"], whole["protocol"])


def test_a_damaged_result_is_made_again(tiny_run, run_copy):
    path = sorted(run_copy.evaluations.glob("step-*.json"))[-1]
    before = distances(json.loads(path.read_text()))
    cut(path)
    assert distances(evaluate(run_copy.path)) == pytest.approx(before, rel=1e-4)


def test_intervals_stay_within_what_a_figure_can_be(tiny_run, tmp_path):
    scores = Scores(distance=3, distance_error=2, recall=0.5, recall_error=0.87, score=1.1, score_error=0.5)
    assert (scores.ci95["distance"][0], scores.ci95["recall"], scores.ci95["score"][0]) == (0, (0, 1), 1)
    table = cli("evaluate", tiny_run.path, "--out", tmp_path, "--n", 6)
    assert " to " in table
    for value, margin in re.findall(r"([\d.]+) ± ([\d.]+)%", table):
        assert float(margin) <= min(float(value), 100 - float(value)) + 0.1
