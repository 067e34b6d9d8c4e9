"""Adapters through the command line, on one of our own runs."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image

import scoresteer as ss
from scoresteer.files import remove
from scoresteer.networks.identity import base_digest
from scoresteer.networks.weights import digest, trained_state
from scoresteer.records.run import Run
from tests.adapters.helpers import TASKS, adapt, adapt_arguments, assert_names_no_path, inputs
from tests.support import assert_identical, cli, own_trainer, read_checkpoint, spawn, train


@pytest.fixture(scope="module")
def runs(tiny_run, clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    base = shutil.copytree(tiny_run.path, folder / "base")
    own = {"ip-adapter": [f"ip_adapter.encoder={clip}"], "lora": ["lora={rank: 4, alpha: 12}"]}
    return {task: adapt(task, base, folder / task, *own.get(task, ()), "optimizer.lr=0.1") for task in TASKS}


@pytest.fixture
def picture(tmp_path):
    Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 20).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def images(out, *arguments):
    cli("sample", *arguments, "--out", out, "--n", 3, "--steps", 2, "--scale", 1)
    return [Image.open(path).tobytes() for path in sorted(out.glob("images/*"))]


@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_is_identical_and_holds_only_the_adapter(task, runs, tmp_path):
    copy = Run(shutil.copytree(runs[task].path, tmp_path / "copy"))
    remove(copy.checkpoint(4))
    cli("train", copy.config, "--out", copy.path)
    assert_identical(copy, runs[task])
    stored = read_checkpoint(copy.checkpoint(4))
    for part in ("weights", "ema", "optimizer"):
        assert all(name.startswith("adapters.") or ".lora_" in name for name in stored[part])
    base = ss.load(stored["config"]["base"])
    assert (stored["config"]["base_step"], stored["config"]["base_digest"]) == (12, base_digest(base))


def test_training_leaves_the_base_bit_identical(pipelines, captioned, clip):

    base = ss.load(pipelines / "ddpm", device="cpu")
    base.network.conv_norm_out = torch.nn.BatchNorm2d(8)
    kinds, data = ss.adapters, ss.ShardDataModule(captioned, batch_size=4, conditions=["label"])
    labelled = (kind(base, data.info.classes) for kind in (kinds.LoRA, kinds.Residual))
    model = kinds.Adapted(
        base, *labelled, kinds.ControlNet(base), kinds.IPAdapter(base, encoder=clip)
    ).train()
    before, trained = {k: v.clone() for k, v in model.state_dict().items()}, trained_state(model)
    frozen = digest(base.state_dict())
    own_trainer(max_steps=4).fit(ss.Adaptation(model), data)
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert digest(base.state_dict()) == frozen
    assert all(name.startswith("adapters.") or ".lora_" in name for name in changed)
    assert len(changed) > 0.9 * len(trained)


def test_a_fresh_process_reproduces_each_export(runs, tmp_path):
    cases = {}
    for task, run in runs.items():
        cli("export", run.path, "--out", tmp_path / task)
        assert_names_no_path(tmp_path / task, tmp_path.parent)
        model = ss.load(run.path, device="cpu")
        condition = model.derive(torch.rand(3, *model.shape), {}) | {"label": torch.arange(3)}
        cases[str(tmp_path / task)] = (*inputs(model), condition), model(*inputs(model), condition)
        with model.at(0):
            assert not torch.equal(model(*inputs(model), condition), cases[str(tmp_path / task)][1])
    torch.save(cases, tmp_path / "cases.pt")
    program = """import sys, torch, scoresteer as ss
for folder, (arguments, expected) in torch.load(sys.argv[1]).items():
    assert torch.equal(ss.load(folder, device="cpu")(*arguments), expected), folder"""
    spawn(tmp_path / "cases.pt", launcher=[sys.executable, "-c", program])


@pytest.mark.parametrize(
    ("task", "base", "strategy"),
    [("lora", "dit", "fsdp"), ("lora", "ddpm", "fsdp"), ("controlnet", "ddpm", "ddp")],
)
def test_two_ranks_train_what_one_does(task, base, strategy, pipelines, captioned, tmp_path):
    one = adapt(task, pipelines / base, tmp_path / "one", f"data.path={captioned}", "optimizer.lr=1e-5")
    spawn("train", one.config, "--out", tmp_path / "two", "trainer.devices=2", f"trainer.strategy={strategy}")
    moments = (read_checkpoint(run.checkpoint(4))["optimizer"] for run in (one, Run(tmp_path / "two")))
    torch.testing.assert_close(*moments, rtol=1e-2, atol=1e-5)


def test_submit_and_nightly_take_an_adapter(runs, tmp_path):
    run = runs["adapter"]
    assert "--nodes=2" in cli("submit", run.config, "--out", tmp_path / "job", "--nodes", 2, "--dry-run")
    copy = Run(shutil.copytree(run.path, tmp_path / "copy"))
    cli("train", copy.config, "--out", copy.path, "nightly.n=6")
    cli("nightly", copy.path, "--now")
    assert [result.step for result in copy.results()] == [2, 4]


def test_a_base_that_takes_no_link_is_copied(run_copy, tiny_shards, tmp_path):
    remove(run_copy.path / "adapted")  # other tests adapt the original
    (run_copy.path / "adapted").touch()
    run = adapt("adapter", run_copy.checkpoint(12), tmp_path / "run", f"data.path={tiny_shards}")
    shutil.rmtree(run_copy.checkpoint(12).parent)
    adapt("adapter", run_copy.path, run.path, "trainer.max_steps=5")
    stacked = images(tmp_path / "stacked", run.path / "base.pt", "--adapter", run.checkpoint(5))
    assert images(tmp_path / "samples", run.path) == stacked


def test_unlabelled_data_is_judged_by_dinov2(tiny_run, picture, tmp_path):
    for name in "abc":
        shutil.copy(picture, picture.with_stem(name))
    ss.pack(tmp_path, shards := tmp_path.with_name("unlabelled"), workers=0)
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    run = adapt("controlnet", base, tmp_path / "run", f"data.path={shards}", "evaluation={every: 4, n: 2}")
    assert run.results()[0].protocol.features == "dinov2"


def test_the_base_is_pinned(run_copy, tiny_shards, tmp_path):
    run = adapt("adapter", run_copy.path, tmp_path / "run")
    expected = images(tmp_path / "before", run.path)
    train(tiny_shards, run_copy.path, "trainer.max_steps=20", "checkpoint.keep=1", "evaluation.every=0")
    remove(run_copy.checkpoint(12))  # as pruning does
    assert images(tmp_path / "after", run.path) == expected

    moved = run_copy.path.rename(tmp_path / "moved")
    with pytest.raises(ss.UserError, match=r"^base: .* If it has moved"):
        ss.load(run.path)
    assert images(tmp_path / "elsewhere", moved, "--adapter", run.path) == expected
    adapt("adapter", moved, run.path, "trainer.max_steps=5")
    with pytest.raises(ss.UserError, match=r"different data\.conditions"):
        adapt("adapter", moved, run.path, "data.conditions=[]", "trainer.max_steps=6")

    shutil.rmtree(moved)
    train(tiny_shards, moved, "seed=1", "evaluation.every=0")
    with pytest.raises(ss.UserError, match="not the base that this model was trained on"):
        ss.load(run.path)
    with pytest.raises(ss.UserError, match="not the base that this model was trained on"):
        images(tmp_path / "wrong", moved, "--adapter", run.path)


def test_an_export_holds_a_base_that_is_a_run(run_copy, tmp_path):
    run = adapt("adapter", run_copy.path, tmp_path / "run", "evaluation.every=4")
    expected = images(tmp_path / "before", run.path)
    cli("export", run.path, "--out", tmp_path / "export", "--with-base")
    assert_names_no_path(tmp_path / "export", tmp_path.parent)
    shutil.rmtree(run_copy.path)
    assert images(tmp_path / "after", (tmp_path / "export").rename(tmp_path / "moved")) == expected


def test_a_failed_export_can_be_tried_again(runs, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("scoresteer.adapters.LoRA.write_stock", full_disk)
        ss.export(runs["lora"].path, tmp_path)
    assert "Exported" in cli("export", runs["lora"].path, "--out", tmp_path)


def test_strengths_and_stacks(runs, tiny_run, picture, tmp_path):
    lora, control, prompt = (runs[task].path for task in ("lora", "controlnet", "ip-adapter"))
    plain = images(tmp_path / "0", tiny_run.path, "--label", "blue")
    asked = ["--label", "blue", "--control", picture]
    assert images(tmp_path / "1", control, *asked, "--strength", 0) == plain
    alone = images(tmp_path / "2", control, *asked)
    assert alone not in (plain, images(tmp_path / "3", control, "--label", "blue", "--control-map", picture))
    asked += ["--prompt-image", picture, "--adapter", control]
    assert images(tmp_path / "4", tiny_run.path, *asked, "--adapter", f"{prompt}:0") == alone
    assert images(tmp_path / "5", lora, *asked, "--adapter", f"{prompt}:0.5") != alone


@pytest.mark.parametrize(
    ("task", "figure"), [("controlnet", "control error"), ("ip-adapter", "prompt similarity")]
)
def test_the_grid_varies_the_strength_and_reports_adherence(task, figure, runs):
    result = json.loads(cli("evaluate", runs[task].path, "--scales", "1,2", "--strengths", "0,1", "--json"))
    cells = result["cells"]
    assert [(cell["strength"], cell["scale"]) for cell in cells] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert cells[0]["adherence"][figure] != cells[2]["adherence"][figure]
    assert figure in runs[task].report.read_text()
    assert len(list(runs[task].evaluations.glob("*/*.png"))) == 4


def test_a_controlnet_learns_to_follow_its_control(tiny_shards, tmp_path):
    longer = "trainer={max_steps: 80, val_check_interval: 80}", "checkpoint.every=80", "optimizer.lr=2e-2"
    base = train(tiny_shards, tmp_path / "base", "data.conditions=[]", "evaluation.every=0", *longer)
    options = [
        "controlnet.control=lowres",
        "data.batch_size=16",
        "trainer.max_steps=60",
        "checkpoint.every=60",
    ]
    model = ss.load(adapt("controlnet", base.path, tmp_path / "run", *options).path, device="cpu")
    real = ss.ShardDataModule(tiny_shards).images(torch.arange(48))[0] / 127.5 - 1
    control = model.derive(real, {})
    samples = ss.sample(model, 48, control, steps=4)
    own, shuffled = (
        model.adherence(x, control, real)["control error"].mean() for x in (samples, samples.roll(1, 0))
    )
    assert own < 0.7 * shuffled


@pytest.mark.parametrize("new_classes", [False, True])
def test_a_merged_lora_needs_no_other_folder(new_classes, run_copy, captioned, tmp_path):
    data = [f"data.path={captioned}"] if new_classes else []
    run = adapt("lora", run_copy.path, tmp_path / "run", "lora={rank: 4, alpha: 12}", *data)
    cli("export", run.path, "--out", tmp_path / "merged", "--merge")
    model, labels = ss.load(run.path, device="cpu"), torch.tensor([0, 2, -1])
    shutil.rmtree(run_copy.path)
    merged = ss.load((tmp_path / "merged").rename(tmp_path / "moved"), device="cpu")
    torch.testing.assert_close(
        merged(*inputs(model), labels), model(*inputs(model), labels), atol=1e-4, rtol=0
    )
    folder = tmp_path / "moved" / ("base" if new_classes else "")
    assert not any("lora" in name for name in safetensors.torch.load_file(folder / "model.safetensors"))


def test_mistakes(runs, tiny_run, captioned, picture, tmp_path):
    sample, base = ["sample", "--out", tmp_path / "out"], runs["lora"].describe()["config"]["base"]
    for arguments, message in [
        (adapt_arguments("lora", base, tmp_path / "out", "lora.targets=qkv,to_q"), "'to_q' matches nothing"),
        (adapt_arguments("lora", base, tmp_path / "out", "data.size=4"), "Leave out data.size"),
        (adapt_arguments("controlnet", base, tmp_path / "out", "controlnet.control=shards"), "no controls"),
        (
            adapt_arguments(
                "controlnet", base, tmp_path / "out", f"data={{path: {captioned}, conditions: [label]}}"
            ),
            "does not know this data's labels",
        ),
        ([*sample, tiny_run.path, "--control", picture], "takes no --control"),
        ([*sample, tiny_run.path, "--strength", 2], "no adapter"),
        ([*sample, tiny_run.path, "--adapter", tiny_run.path], "trained as `dsm`"),
        ([*sample, tiny_run.path, "--adapter", "a:nan"], "finite number"),
        ([*sample, runs["controlnet"].path, "--control", tmp_path / "none.png"], "Cannot read the image"),
        (["export", runs["adapter"].path, "--out", tmp_path / "out", "--merge"], "Only a LoRA"),
    ]:
        with pytest.raises(ss.UserError, match=message):
            cli(*arguments)
        assert not (tmp_path / "out").exists()
