"""A run stays tied to the base, encoders and reward that it began with, and an export keeps them private."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from PIL import Image

import scoresteer as ss
from scoresteer.records.run import Run
from tests.support import cli, tiny_vae, train

JOB = ["trainer.max_steps=2", "trainer.precision=32-true", "evaluation.every=0", "wandb.mode=disabled"]
QUICK = ["--n", 4, "--steps", 2, "--scales", 1, "--features", "classifier", "--json"]


def change_weights(folder):
    [path] = folder.glob("*.safetensors")
    weights = {name: 1.5 * value for name, value in safetensors.torch.load_file(path).items()}
    path.unlink()  # it may be a link into the hub's cache
    safetensors.torch.save_file(weights, path, {"format": "pt"})


def change(pipeline, part):
    if part == "scheduler":
        path = pipeline / "scheduler" / "scheduler_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"beta_end": 0.02}))
    else:
        change_weights(pipeline / part)


@pytest.mark.parametrize("part", ["vae", "text_encoder", "scheduler"])
def test_every_part_of_a_pipeline_counts(pipelines, captioned, tmp_path, part):
    base = shutil.copytree(pipelines / "sd1", tmp_path / "base")
    cli("train", "lora", "--out", tmp_path / "lora", f"base={base}", f"data.path={captioned}", *JOB)
    command = ["evaluate", base, "--data", captioned, "--out", tmp_path / "out", *QUICK]
    before = json.loads(cli(*command))
    change(base, part)
    after = json.loads(cli(*command))
    assert before["cells"][0]["distance"] != after["cells"][0]["distance"]
    assert len(list(tmp_path.glob("out/evaluations/*.json"))) == 2
    with pytest.raises(ss.UserError, match=r"not the .* that this model was trained"):
        ss.load(tmp_path / "lora")


def test_a_latent_model_refuses_another_autoencoder(tiny_shards, tmp_path):
    tiny_vae().save_pretrained(tmp_path / "vae")
    run = train(tiny_shards, tmp_path / "run", f"data.autoencoder={tmp_path / 'vae'}", *JOB)
    (tmp_path / "vae" / "another.safetensors").touch()
    ss.load(run.path)
    (tmp_path / "vae" / "another.safetensors").unlink()
    change_weights(tmp_path / "vae")
    with pytest.raises(ss.UserError, match="not the autoencoder"):
        ss.load(run.path)
    with pytest.raises(ss.UserError, match="not the autoencoder"):
        cli("train", run.config, "--out", run.path, "trainer.max_steps=3")


def test_a_hub_base_stays_at_its_revision(pipelines, captioned, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--someone--ddpm"

    def publish(commit):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return shutil.copytree(pipelines / "ddpm", repository / "snapshots" / commit)

    publish("a" * 40)
    cli("train", "lora", "--out", tmp_path / "lora", "base=someone/ddpm", f"data.path={captioned}", *JOB)
    before = ss.sample(ss.load(tmp_path / "lora"), 2, 0, steps=2)
    change_weights(publish("b" * 40) / "unet")
    assert torch.equal(ss.sample(ss.load(tmp_path / "lora"), 2, 0, steps=2), before)
    cli("train", "lora", "--out", tmp_path / "lora", "base=someone/ddpm", f"data.path={captioned}", *JOB)


def test_a_predictor_that_trains_on_does_not_change_the_reward(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    predictor = ["train", "predictor", "--out", tmp_path / "predictor", f"base={base}", *JOB]
    cli(*predictor)

    def tune(name, steps):
        keys = [f"base={base}", f"reward={tmp_path / 'predictor'}", "finetuning.steps=2", *JOB]
        cli("train", "draft", "--out", tmp_path / name, *keys, f"trainer.max_steps={steps}")
        return Run(tmp_path / name)

    for name in ("undisturbed", "disturbed"):
        tune(name, 1)
    expected = tune("undisturbed", 2).history()
    cli(*predictor, "trainer.max_steps=20")
    found = tune("disturbed", 2).history()
    rewards = [[row["train/reward"] for row in rows if "train/reward" in row] for rows in (expected, found)]
    assert rewards[0] == rewards[1] and len(rewards[0]) == 2
    (tmp_path / "predictor").rename(tmp_path / "elsewhere")
    assert max(tune("disturbed", 3).checkpoints()) == 3


def test_a_module_that_the_reward_imports_may_not_change(tiny_run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sign.py").write_text("SIGN = 1")
    (tmp_path / "reward.py").write_text("from sign import SIGN\ndef r(x): return SIGN * x.mean((1, 2, 3))")
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    keys = [f"base={base}", f"reward={tmp_path}/reward.py:r", "finetuning.steps=2", *JOB]
    command = ["train", "draft", "--out", tmp_path / "run", *keys]
    cli(*command)
    (tmp_path / "sign.py").write_text("SIGN = -1")
    with pytest.raises(ss.UserError, match="imports has changed"):
        cli(*command, "trainer.max_steps=3")
    (tmp_path / "run" / "rewards" / "reward.py").unlink()
    cli(*command, "trainer.max_steps=3")


def test_a_copied_config_drops_the_revision_of_an_encoder_that_it_replaces(tiny_shards, tmp_path):
    tiny_vae().save_pretrained(tmp_path / "vae")
    keys = [f"data.autoencoder={tmp_path / 'vae'}", f"pins.autoencoder_revision=someone/vae@{'a' * 40}"]
    run = train(tiny_shards, tmp_path / "run", *keys, *JOB)
    assert list(run.describe()["config"]["pins"]) == ["autoencoder"]


def test_a_network_is_scored_again_when_a_module_that_it_imports_changes(tiny_shards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "gain.py").write_text("GAIN = 1")
    (tmp_path / "net.py").write_text(
        "import gain, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(12, 12)\n"
        "    def forward(self, x, u, condition): return gain.GAIN * super().forward(x)\n"
    )
    run = train(tiny_shards, tmp_path / "run", f"model.network={tmp_path}/net.py:Net", *JOB)
    before = json.loads(cli("evaluate", run.path, *QUICK))
    (tmp_path / "gain.py").write_text("GAIN = 3")
    monkeypatch.setattr("gain.GAIN", 3)
    after = json.loads(cli("evaluate", run.path, *QUICK))
    assert after["cells"][0]["distance"] != before["cells"][0]["distance"]


def test_a_reward_whose_image_has_changed_is_refused(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    Image.linear_gradient("L").resize((12, 8)).save(tmp_path / "mask.png")
    Image.new("RGB", (12, 8), "red").save(tmp_path / "goal.png")
    reward = f"reward=inpaint:{tmp_path}/goal.png,{tmp_path}/mask.png"
    command = ["train", "learned-h", "--out", tmp_path / "h", f"base={base}", reward, *JOB]
    cli(*command)
    Image.new("RGB", (12, 8), "blue").save(tmp_path / "goal.png")
    with pytest.raises(ss.UserError, match="have changed since this run began"):
        cli(*command, "trainer.max_steps=3")


@pytest.mark.parametrize(("name", "condition", "scale"), [("sd1", "--prompt", 7.5), ("dit", "--label", 4)])
def test_a_pretrained_model_is_guided_as_its_pipeline_is(pipelines, tmp_path, name, condition, scale):
    drawn = cli(
        "sample", pipelines / name, "--out", tmp_path, "--n", 1, "--steps", 2, condition, "tench", "--json"
    )
    assert json.loads(drawn)["scale"] == scale


def test_an_export_holds_its_base_only_when_asked(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run.path, tmp_path / "b`<img src=x>[a](b)\n# c")
    cli("train", "lora", "--out", tmp_path / "lora", f"base={base}", *JOB)
    cli("export", tmp_path / "lora", "--out", tmp_path / "alone")
    assert not (tmp_path / "alone" / "base").exists()
    card = (tmp_path / "alone" / "README.md").read_text()
    assert "img src=x" in card and not any(text in card for text in ("<img", "[a]", "\n# c", str(tmp_path)))
    expected = ss.sample(ss.load(tmp_path / "alone"), 2, 0, steps=2)

    cli("export", tmp_path / "lora", "--out", tmp_path / "whole", "--with-base")
    shutil.rmtree(base)
    assert torch.equal(ss.sample(ss.load(tmp_path / "whole"), 2, 0, steps=2), expected)


def test_markup_in_a_bases_name_stays_text_in_the_card(pipelines, captioned, tmp_path):
    base = shutil.copytree(pipelines / "ddpm", tmp_path / "b`<img src=x>[a](b)")
    cli("train", "lora", "--out", tmp_path / "lora", f"base={base}", f"data.path={captioned}", *JOB)
    for options in ([], ["--merge"]):
        cli("export", tmp_path / "lora", "--out", tmp_path / f"export{len(options)}", *options)
    cards = list(tmp_path.glob("export*/**/README.md"))
    assert {card.relative_to(tmp_path).parts[0] for card in cards} == {"export0", "export1"}
    for card in cards:
        assert "<img" not in card.read_text() and "[a]" not in card.read_text()


def test_weights_that_hack_their_reward_are_not_the_default(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run.path, tmp_path / "base")
    (tmp_path / "reward.py").write_text("def bright(x): return x.mean((1, 2, 3))")
    keys = [f"base={base}", f"reward={tmp_path}/reward.py:bright", "finetuning={steps: 2, watch_every: 1}"]
    keys += [*JOB, "checkpoint.every=1", "evaluation={n: 12, steps: 2, every: 100}", "optimizer.lr=1e-9"]
    cli("train", "draft", "--out", tmp_path / "run", *keys)

    def collapse(step):
        path = tmp_path / "run" / "rewards" / f"step-{step:08d}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"diversity": 0}))

    collapse(2)
    assert (
        json.loads(cli("sample", tmp_path / "run", "--out", tmp_path / "a", "--n", 1, "--json"))["step"] == 1
    )
    assert "step 1 " in cli("export", tmp_path / "run", "--out", tmp_path / "b")
    collapse(1)
    with pytest.raises(ss.UserError, match=r"reward hacking.*--step 2"):
        ss.load(tmp_path / "run")
    assert "step 2 " in cli("export", tmp_path / "run", "--out", tmp_path / "c", "--step", 2)
