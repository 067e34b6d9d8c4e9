"""Several guidance methods in one paired grid."""

import json
import math
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from rich.console import Console

import scoresteer as ss
from scoresteer.callbacks.grid_logging import grid_figures, log_grid
from scoresteer.callbacks.wandb import mirrored
from scoresteer.evaluation.estimates import Estimate
from scoresteer.evaluation.metrics import frechet_distance, square_root
from scoresteer.evaluation.pairing import pair_cells
from scoresteer.evaluation.report.tables import terminal_table
from scoresteer.records.cells import Cell
from scoresteer.records.ranking import headline, own_results
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.settings.job import Wandb
from scoresteer.steering import CFG
from tests.evaluation.test_intervals import CENTRES, COVARIANCE, LABELS, WIDTH, N, draw
from tests.support import cli, latest_result

EXAMPLE = Path(__file__).parents[2] / "examples" / "guidance_rule.py"
RULE = f"{EXAMPLE}:FadingCFG"


def doubled(base, scale, factor=2):
    return CFG(base, factor * scale)


@pytest.fixture(scope="module")
def compared(tiny_run, tmp_path_factory):
    return ss.evaluate(
        tiny_run.path, methods=["cfg", doubled], scales=[1, 2], out=tmp_path_factory.mktemp("compared")
    )


def test_methods_share_their_noise_and_labels(compared):
    cells = {(cell.method, cell.scale): cell for cell in compared.cells}
    assert list(cells) == [("cfg", 1), ("cfg", 2), ("doubled", 1), ("doubled", 2)]
    assert cells["doubled", 1].figures == cells["cfg", 2].figures
    for row in compared.comparisons_by_scale:
        difference = cells["doubled", row.scale].distance - cells["cfg", row.scale].distance
        assert row.figures["distance"].difference == pytest.approx(difference)
    [best] = compared.comparisons
    leaders = [compared.of_method(label).best for label in ("doubled", "cfg")]
    assert [best.scale, best.baseline_scale] == [cell.scale for cell in leaders]
    assert best.figures["distance"].difference == pytest.approx(leaders[0].distance - leaders[1].distance)


def test_a_method_has_the_cells_and_the_protocol_of_a_grid_of_its_own(compared, tiny_run):
    alone = latest_result(tiny_run)
    part = compared.of_method("cfg")
    assert part.protocol.key == alone.protocol.key != compared.protocol.key
    assert part.cells[0].distance == pytest.approx(alone.cells[0].distance, rel=1e-4)


def test_the_command_compares_reuses_and_extends_and_sample_finds_each_method(run_copy, tmp_path):
    shutil.rmtree(run_copy.evaluations)
    command = ["evaluate", run_copy.path, "--method", "cfg", "--method", RULE, "--scales"]
    first = Result(**json.loads(cli(*command, "2,5", "--json")))
    table = cli(*command, "7")
    assert "FadingCFG - cfg" in table and "At their best scales" in " ".join(table.split())
    [result] = run_copy.results()
    assert [cell.scale for cell in result.cells] == [2, 5, 7] * 2 and len(result.comparisons_by_scale) == 3
    assert result.cells[0].seconds == first.cells[0].seconds
    for label, options in {"cfg": [], "FadingCFG": ["--method", RULE]}.items():
        drawn = json.loads(
            cli("sample", run_copy.path, "--out", tmp_path / label, "--n", 1, "--json", *options)
        )
        assert drawn["scale"] == result.of_method(label).best.scale


def test_a_comparison_does_not_displace_the_runs_headline(run_copy):
    before = latest_result(run_copy)
    ss.evaluate(run_copy.path, methods=["cfg", doubled], scales=[2])
    assert (
        headline(own_results(run_copy), Evaluation(**run_copy.describe()["config"]["evaluation"])) == before
    )


def test_a_rule_from_python_is_never_read_from_disk(tiny_run, tmp_path):
    def evaluate(factor):
        def rule(base, scale):
            return CFG(base, factor * scale)

        result = ss.evaluate(tiny_run.path, methods=["cfg", rule], scales=[2], out=tmp_path)
        return result.comparisons[0].figures["distance"]

    assert (evaluate(1).difference, evaluate(1).error) == (0, 0) and evaluate(3).difference != 0


def test_an_interval_goes_to_the_methods_that_have_one(tiny_run, tmp_path):
    result = ss.evaluate(
        tiny_run.path, methods=["cfg", doubled], scales=[1, 2], intervals=["all", (0.3, 5)], out=tmp_path
    )
    assert [cell.method for cell in result.cells] == ["cfg"] * 3 + ["doubled"] * 2 and not result.missing


def test_a_search_gives_each_method_a_winner_with_all_samples(tiny_run, tmp_path):
    options = {"methods": ["cfg", doubled], "scales": [1, 9, 30], "n": 200, "steps": 1, "out": tmp_path}
    found = ss.evaluate(tiny_run.path, search=True, **options)
    full = ss.evaluate(tiny_run.path, **options)
    assert {cell.method for cell in found.cells if not cell.dropped_at} == {"cfg", "doubled"}
    assert any(cell.dropped_at for cell in found.cells) and len(found.comparisons_by_scale) == 3
    [searched], [whole] = found.comparisons, full.comparisons
    assert searched.n == 200
    assert searched.figures["distance"].difference == pytest.approx(
        whole.figures["distance"].difference, abs=1e-3
    )


def test_labels_stay_text_everywhere(tiny_run, tmp_path):
    def rule(base, scale, note):
        return CFG(base, scale)

    methods = ["cfg", partial(rule, note="<i>[/b]$\\x$/../\x1b")]
    result = ss.evaluate(tiny_run.path, methods=methods, scales=[2], out=tmp_path / "out")
    for page in (result._repr_html_(), result.report.read_text()):
        assert "&lt;i&gt;[/b]" in page and "<i>" not in page
    assert len(list(tmp_path.glob("out/evaluations/*/*.png"))) == 2
    console = Console(width=300)
    with console.capture() as shown:
        console.print(terminal_table(result))
    assert "[/b]" in shown.get() and "\x1b" not in shown.get()


def test_wandb_gets_the_differences(compared, run_copy):
    key = "eval/classifier_distance_difference/doubled_minus_cfg"
    figures = grid_figures(compared)
    assert (figures[f"{key}_low"], figures[f"{key}_high"]) == compared.comparisons[0].ci95["distance"]
    with mirrored(run_copy, Wandb(mode="offline"), "nightly") as [logger]:
        log_grid(logger, compared, compared.report.parent / "evaluations")
    [file] = run_copy.path.glob("wandb/offline*/files/media/table/eval/methods*.json")
    assert [row[0] for row in json.loads(file.read_text())["data"]] == ["best", "same", "same"]


def test_the_example_compares_its_rule_with_cfg(run_copy, monkeypatch, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    monkeypatch.setattr(sys, "argv", ["guidance_rule.py", str(run_copy.path)])
    result = runpy.run_path(str(EXAMPLE), run_name="__main__")["result"]
    assert "FadingCFG - cfg lies between" in capsys.readouterr().out
    assert all(row.figures["distance"].difference for row in result.comparisons_by_scale)


def paired(template, estimates):
    """Return a result whose cells have these distances, by (method, scale)."""
    cells = [
        Cell(method=method, scale=scale, distance=found.value, distance_error=found.error(), seconds=0)
        for (method, scale), found in estimates.items()
    ]
    result = template.model_copy(update={"cells": cells})
    pair_cells(result, lambda point, n: {"distance": estimates[point.method, point.scale]})
    return result


def covers(comparison, truth):
    low, high = comparison.ci95["distance"]
    return low <= truth <= high


def test_paired_intervals_cover_the_exact_differences(compared):
    """A shift of s along every feature has the distance WIDTH s^2."""
    shifts = {("cfg", 1): 0.2, ("cfg", 2): 0.4, ("doubled", 1): 0.45, ("doubled", 2): 0.25}
    mean = CENTRES.mean(0).double()
    root = square_root(COVARIANCE)
    results = []
    for seed in range(300):
        found = {key: frechet_distance(draw(seed, s), mean, root).within(LABELS) for key, s in shifts.items()}
        results.append(paired(compared, found))
    best = sum(covers(result.comparisons[0], WIDTH * (0.25**2 - 0.2**2)) for result in results)
    same = sum(covers(result.comparisons_by_scale[0], WIDTH * (0.45**2 - 0.2**2)) for result in results)
    assert 0.92 <= best / 300 <= 0.98 and 0.92 <= same / 300 <= 0.98
    [gap] = results[0].comparisons
    apart = math.hypot(results[0].cells[0].distance_error, results[0].cells[3].distance_error)
    assert gap.figures["distance"].error < apart / 3


def test_the_luckiest_of_many_equal_scales_does_not_win(compared):
    """All cells are truly equal and independent, and one method has twelve times the tries."""
    keys = [("cfg", 1), *(("doubled", scale) for scale in range(12))]
    noise = torch.randn(300, len(keys), N, generator=torch.Generator().manual_seed(0))
    results = [paired(compared, dict(zip(keys, map(Estimate.mean, each), strict=True))) for each in noise]
    best = [result.comparisons[0] for result in results]
    assert sum(covers(each, 0) for each in best) / 300 >= 0.95
    assert sum(covers(each.model_copy(update={"choices": 1}), 0) for each in best) / 300 < 0.9
