"""`ss.evaluate` and `ss.score`, and how their results show."""

import json
import sys
import tempfile

import pytest
import torch
from matplotlib.figure import Figure

import scoresteer as ss
from scoresteer.records.result import Result
from tests.support import cli, files_of, latest_result, run_as_two_ranks, spawn, torchrun

TINY = {"n": 13, "steps": 2, "scales": [1, 3], "features": "classifier"}


def distances(result):
    return [cell.distance for cell in result.cells]


def test_a_model_in_memory_scores_as_its_run_and_leaves_nothing(tiny_run, tiny_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = files_of(tiny_run.path)
    model = ss.load(tiny_run.path).train()
    for data in (tiny_shards, ss.ShardDataModule(tiny_shards)):
        result = ss.evaluate(model, data=data, **TINY)
        assert result.protocol == latest_result(tiny_run).protocol
        assert distances(result) == pytest.approx(distances(latest_result(tiny_run)), rel=1e-4)
    assert result.report is None and not list(tmp_path.iterdir()) and files_of(tiny_run.path) == before
    assert all(part.training for part in model.modules())


def test_a_model_in_memory_is_scored_anew_and_sets_no_default(run_copy, tiny_shards):
    def default_scale():
        return ss.load(run_copy.path, best=True).settings.scale

    before = default_scale()
    larger = TINY | {"n": 26, "scales": [0, before, 6]}  # it counts only if it also tries the best so far
    model = ss.load(run_copy.path)
    first, second = (ss.evaluate(model, data=tiny_shards, out=run_copy.path, **larger) for _ in range(2))
    assert first.model and first.updated < second.updated and second.report == run_copy.report
    assert default_scale() == before
    by_path = ss.evaluate(run_copy.path, **larger)
    assert default_scale() == by_path.best.scale != before


def test_the_function_and_the_command_give_one_result(run_copy):
    result = ss.evaluate(run_copy.path, scales=[2], steps=[1, 2], interval=(0.3, 5), ema=0.15, seed=3)
    options = ["--scales", 2, "--steps", "1,2", "--interval", "0.3,5", "--ema", 0.15, "--seed", 3, "--json"]
    printed = Result(**json.loads(cli("evaluate", run_copy.path, *options)))
    assert printed.model_dump() == result.model_dump() and len(result.cells) == 2
    assert "interval 0.3 to 5" in result.report.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give --data"),
        ({"data": "s3://user:secret@bucket/shards"}, "holds a password"),
        ({"data": torch.zeros(3)}, "ShardDataModule"),
        ({"step": 4}, "given by its path"),
        ({"n": 1}, "n=1"),
        ({"metrics": [distances], "rank_by": distances}, "name of a figure"),
        ({"interval": "all", "intervals": ["all"]}, "not both"),
    ],
)
def test_wrong_arguments_are_refused(tiny_run, arguments, message):
    with pytest.raises(ss.UserError, match=message) as error:
        ss.evaluate(ss.load(tiny_run.path), **arguments)
    assert "secret" not in str(error.value)


def test_a_result_shows_in_a_notebook(tiny_run):
    result = latest_result(tiny_run)
    page = result._repr_html_()
    assert f"{result.best.distance:.2f}"[:-1] in page and page.count("data:image/svg") == 1
    assert len(repr(result)) < 120 and f"scale {result.best.name}" in repr(result) == str(result)
    figure = result.plot()
    assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
    assert list(figure.axes[0].containers[0].lines[0].get_ydata()) == distances(result)


def test_reading_a_result_imports_nothing_heavy():
    heavy = "{'torch', 'matplotlib', 'jinja2'} & sys.modules.keys()"
    code = f"import sys, scoresteer.records.result; assert not {heavy}"
    spawn("-c", code, launcher=[sys.executable])


def test_tensors_score_as_the_files_that_hold_them(tiny_run, tiny_shards):
    data = ss.ShardDataModule(tiny_shards)
    pixels, labels = data.images(torch.arange(72))
    expected = ss.score(tiny_shards, tiny_run.path)
    for images in (pixels, pixels / 127.5 - 1):
        scored = ss.score(images, data, labels=labels, features="classifier")
        assert scored.figures == expected.figures and scored.protocol == expected.protocol
    darker = ss.score(pixels // 2, pixels, reference_labels=labels, features="classifier")
    assert darker.distance > 1 > 1e3 * abs(expected.distance) and darker.agreement is None
    assert "kernel distance" in darker._repr_html_() and len(repr(darker)) < 80
    assert ss.score(pixels, pixels, reference_labels=labels, features="classifier", size=4).shape == (3, 4, 4)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (torch.zeros(4, 8, 12, 3), None, "1 or 3"),
        (torch.zeros(4, 3, 8, 12).long(), None, "uint8"),
        (torch.zeros(1, 3, 8, 12), None, "one image"),
        (torch.zeros(4, 3, 8, 12), [0, 1], "each of the 4"),
        (torch.linspace(0, 1, 12).expand(4, 3, 8, 12), None, "from 0 to 1, and floats are read as"),
        (torch.linspace(0, 255, 12).expand(4, 3, 8, 12), None, "from 0 to 255, and floats are read as"),
        ([1, 2], None, "Give a path"),
    ],
)
def test_wrong_tensors_are_refused(tiny_run, images, labels, message):
    with pytest.raises(ss.UserError, match=message):
        ss.score(images, tiny_run.path, labels=labels)


def test_adapters_in_memory_are_scored_at_each_strength(run_copy, tiny_shards, tmp_path):
    keys = [f"base={run_copy.path}", "trainer.max_steps=2", "evaluation.every=0", "wandb.mode=disabled"]
    cli("train", "lora", "--out", tmp_path / "lora", f"data.path={tiny_shards}", "data.batch_size=8", *keys)
    options = {"strengths": [0, 1], "sampler": "euler", "interval": "all", **TINY}
    saved = ss.evaluate(run_copy.path, adapters=[(tmp_path / "lora", 1)], **options)
    result = ss.evaluate(ss.load(tmp_path / "lora"), data=tiny_shards, **options)
    assert distances(result) == pytest.approx(distances(saved), rel=1e-3) and len(set(distances(result))) == 4


def test_ranks_of_the_users_own_group_all_get_the_result(tiny_run, tiny_shards, tmp_path):
    code = f"""
import pathlib, torch.distributed as dist, scoresteer as ss
dist.init_process_group("gloo")
result = ss.evaluate(ss.load({str(tiny_run.path)!r}), data={str(tiny_shards)!r}, **{TINY})
pathlib.Path(f"{{dist.get_rank()}}.json").write_text(result.model_dump_json())
dist.destroy_process_group()
"""
    (tmp_path / "both.py").write_text(code)
    spawn("both.py", launcher=torchrun(2), cwd=tmp_path)
    first, second = (Result.read(tmp_path / f"{rank}.json") for rank in range(2))
    assert first == second
    assert distances(first) == pytest.approx(distances(latest_result(tiny_run)), rel=1e-3)


LEAVING = """
import sys, weakref, torch.distributed as dist
from scoresteer import ranks

store, rank = sys.argv[1], int(sys.argv[2])
for turn in range(2):
    dist.init_process_group("gloo", init_method=f"file://{store}{turn}", rank=rank, world_size=2)
    assert ranks.most(rank) == 1
    group = weakref.ref(ranks.host_group())
    assert group() is ranks.host_group()
    dist.destroy_process_group()
    assert group() is None
"""


def test_our_group_ends_with_the_users(tmp_path):
    """A group's threads that outlive it can abort the process while Python exits."""
    run_as_two_ranks(LEAVING, tmp_path / "store")
