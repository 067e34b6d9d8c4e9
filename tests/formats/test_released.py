"""What each release wrote, by its `write.py`. It is never written again, and later ones must open it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scoresteer as ss
from scoresteer.files import copy_tree
from scoresteer.optim.ema import exponent
from scoresteer.records.run import Run
from tests.support import cli, read_checkpoint

EXPORTS = ["base", "lora-export", "adapter-export", "controlnet-export", "ip-adapter-export"]


def recorded(name):
    return safetensors.torch.load_file("outputs.safetensors")[name]


@pytest.fixture(autouse=True, params=["version-1", "version-2", "version-3"])
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "copy"))
    monkeypatch.setenv("SCORESTEER_BF16", "0")


def assert_as_recorded(path, name):
    model, (x, t, label) = ss.load(path, device="cpu"), (recorded(key) for key in ("x", "t", "label"))
    pictures = model.derive(x.tanh(), {}) if hasattr(model, "derive") else {}
    found = model(x, t) if name == "classifier" else model(x, t, {"label": label} | pictures)
    torch.testing.assert_close(found, recorded(name), atol=2e-5, rtol=0)


def test_the_shards_hold_the_same_samples_in_the_same_order():
    data = ss.ShardDataModule("shards", batch_size=8)
    torch.testing.assert_close(data.images(torch.arange(12)), (recorded("pixels"), recorded("labels")))
    assert torch.equal(next(iter(data.train_dataloader()))["index"], recorded("order"))
    assert (data.info.classes, data.info.validation_count) == (["red", "green", "blue"], 3)
    assert data.info.fingerprint == Run("transformer").describe()["data"]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_recorded_output(name):
    assert_as_recorded(name, name)
    assert name == "base" or (recorded(name) - recorded("base")).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["transformer", "unet", "classifier", "lora"])
def test_a_run_opens_exports_resumes_and_evaluates(name):
    run = Run(name)
    cli("export", name, "--out", "exported")
    copy_tree(run.checkpoint(8), Path("alone.pt"))
    for path in (name, "alone.pt", "exported"):
        assert_as_recorded(path, name)

    identity = run.describe()  # as a run holds its base's path, which the fixture cannot know
    identity["config"]["base"] = identity["config"]["base"] and str(Path("base").absolute())
    run.identity.write_text(json.dumps(identity))
    # Too low a rate to move anything, so that what differs afterwards was not restored.
    cli("train", run.config, "--out", name, "trainer.max_steps=9", "optimizer.lr=1e-12", "evaluation.every=0")
    before, after = map(read_checkpoint, (Path("alone.pt"), run.checkpoint(9)))
    for key, value in before["weights"].items():
        torch.testing.assert_close(after["weights"][key], value)
    lag, expected = (
        {key: stored["ema"][key] - value for key, value in before["weights"].items()}
        for stored in (after, before)
    )
    decay = (8 / 9) ** (exponent(before["config"]["ema"]["length"]) + 1)
    torch.testing.assert_close(
        lag, {key: decay * value for key, value in expected.items()}, atol=1e-6, rtol=0
    )
    assert max(value.abs().max() for value in lag.values()) > 3e-6
    assert {value.item() for key, value in after["optimizer"].items() if key.endswith(":step")} == {9}
    assert after["optimizer"].keys() == before["optimizer"].keys()

    result = json.loads(cli("evaluate", name, "--n", 6, "--steps", 2, "--scales", "1,2", "--json"))
    assert (result["step"], [cell["scale"] for cell in result["cells"]]) == (9, [1, 2])


@pytest.mark.parametrize("model", ["transformer", "base"])
def test_an_evaluation_still_names_the_best_scale(model):
    [path] = Path("transformer/evaluations").glob("*.json")
    stored = json.loads(path.read_bytes())
    [result] = Run("transformer").results()
    assert result.name == path.stem
    assert [cell.distance for cell in result.cells] == [cell["distance"] for cell in stored["cells"]]
    assert json.loads(cli("status", "transformer", "--json"))["best"]["scale"] == stored["best_scale"] != 1
    assert (
        json.loads(cli("sample", model, "--out", "out", "--n", 1, "--json"))["scale"] == stored["best_scale"]
    )


@pytest.mark.parametrize("in_a_copy", ["version-2", "version-3"], indirect=True)
def test_a_fine_tuning_and_a_network_of_ones_own():
    assert_as_recorded("draft", "draft")
    cli("trust", "own-model/network.py:Net")
    for model in (ss.load(name, device="cpu") for name in ("own", "own-model")):
        found = model.decode(model(recorded("x")[:, 0, 0, :2], recorded("t")))
        torch.testing.assert_close(found, recorded("own"))
    cli("train", "own/config.yaml", "--out", "own", "trainer.max_steps=9")
    assert max(Run("own").checkpoints()) == 9


@pytest.mark.parametrize("in_a_copy", ["version-3"], indirect=True)
def test_an_objective_of_ones_own_resumes_with_its_parameters():
    assert_as_recorded("objective", "objective")
    run = Run("objective")
    before = read_checkpoint(run.checkpoint(8))["objective"]["offset"]
    assert before.max() < 0.99  # it began at 1
    cli("train", run.config, "--out", "objective", "trainer.max_steps=9", "optimizer.lr=1e-12")
    torch.testing.assert_close(read_checkpoint(run.checkpoint(9))["objective"]["offset"], before)
