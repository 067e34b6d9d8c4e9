"""Every method from `sample` and `evaluate`, on a tiny model whose class is its brightest colour."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import scoresteer as ss
from scoresteer.datamodules.samples.images import read_image
from scoresteer.files import remove
from scoresteer.records.run import Run
from tests.support import CLASSES, TINY, assert_identical, cli, curve, latest_result, tiny_vae, train

pytestmark = pytest.mark.xdist_group("guides")  # one worker, so that the guides are trained once
REWARDS = """
def blue(x): return 8 * (x[:, 2] - x[:, :2].mean(1)).mean((1, 2))
def not_blue(x): return 3 - blue(x)
def black_box(x): return blue(x).tolist()
def colour(x, label): return 8 * x.mean((2, 3))[range(len(x)), label]
"""
SMALL = [key for key in TINY if not key.startswith(("model.", "evaluation"))]
SMALL += ["predictor.width=8", "evaluation={n: 6, steps: 2, scales: [1, 3], every: 6}"]


def train_guide(preset, base, out, *overrides):
    cli("train", preset, "--out", out, f"base={base}", *SMALL, *overrides)
    return Run(out)


@pytest.fixture(scope="module")
def parts(tiny_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    (folder / "rewards.py").write_text(REWARDS)
    longer = ("trainer.max_steps=60", "checkpoint.every=30", "trainer.val_check_interval=60")
    base = train(
        tiny_shards,
        folder / "base",
        "data.conditions=[]",
        "evaluation.every=0",
        "model.transformer={patch: 2, local: false, skip: false}",  # in 60 steps this one finds every colour
        "loss.times={mean: 0, std: 1}",
        "optimizer.lr=0.015",
        *longer,
    )
    longer = (*longer, "evaluation.every=30", "optimizer.lr=0.001")
    train_guide("predictor", base.path, folder / "predictor", *longer)
    # At the predictor's rate it stays so unsure that scale 4 turns fewer than half of the samples blue.
    train_guide("classifier", base.path, folder / "classifier", *longer, "optimizer.lr=0.02")
    train_guide(
        "learned-h",
        base.path,
        folder / "h",
        f"reward={folder / 'predictor'}",
        "h.labels=all",
        *longer,
        "optimizer.lr=0.01",
    )
    paths = {name: folder / name for name in ("base", "classifier", "predictor", "h")}
    return SimpleNamespace(**paths, rewards=folder / "rewards.py", early=base.checkpoint(30))


def words(line, parts):
    return [word.format(**vars(parts)) for word in line.split()]


def draw(model, out, *arguments, n=12):
    summary = json.loads(cli("sample", model, "--out", out, "--n", n, "--steps", 6, "--json", *arguments))
    return torch.stack([read_image(path) for path in sorted((out / "images").iterdir())]).float(), summary


def share_blue(images):
    return (images.mean((2, 3)).argmax(1) == 2).float().mean()


@pytest.mark.parametrize(
    "line",
    [
        "classifier --guide {classifier} --label blue --scale 4",
        "universal --guide {predictor} --label blue --option backward_steps=2 --option repeats=2",
        "reward-gradient --reward {rewards}:blue --option normalize=true --option ramp=falling --scale 0.5",
        "reward-gradient --reward {rewards}:colour --label blue",
        "rejection --reward {rewards}:not_blue --option event=true",
        "importance --reward {predictor} --option label=blue",
        "best-of-n --reward {rewards}:black_box",
        "smc --reward {rewards}:black_box",
        "smc --reward {predictor} --label blue --option proposal=guided --option particles=8",
        "doob --reward {rewards}:black_box --option rollouts=8 --option rollout_steps=4",
        "doob --guide {h} --label blue --scale 2",
    ],
)
def test_every_method_steers(parts, tmp_path, line):
    steered, _ = draw(parts.base, tmp_path / "all", "--method", *words(line, parts))
    assert share_blue(steered) >= 0.75 > share_blue(draw(parts.base, tmp_path / "plain")[0])
    few, _ = draw(parts.base, tmp_path / "few", "--method", *words(line, parts), "--batch-size", 5, n=3)
    torch.testing.assert_close(few, steered[:3], atol=1, rtol=0)


def test_h_for_some_classes_is_judged_on_those(parts, tmp_path):
    keys = f"reward={parts.predictor}", "h.labels=[blue]", "trainer.max_steps=2"
    assert latest_result(train_guide("learned-h", parts.base, tmp_path, *keys)).rows == ["blue"]


def test_sample_reports_what_smc_learned(parts, tmp_path):
    line = words("--method smc --reward {rewards}:blue --batch-size 32 --scale", parts)
    summary = draw(parts.base, tmp_path / "tilted", *line, 2)[1]
    assert summary["sampler"] == "sde"
    expected = ss.steering.smc(
        ss.load(parts.base), ss.steering.load_reward(f"{parts.rewards}:blue"), 0.5, 12, particles=16, steps=6
    )
    assert summary["figures"] == pytest.approx(
        {k: getattr(expected, k) for k in summary["figures"]}, rel=1e-3
    )
    flat = draw(parts.base, tmp_path / "flat", *line, 0)[1]["figures"]
    assert flat == pytest.approx({"log_z": 0, "ess": 16, "lowest_ess": 16, "ancestors": 16})


def test_autoguidance_by_an_earlier_checkpoint(parts, tmp_path):
    line = words("--method autoguidance --guide {early} --scale", parts)
    for scale, model in ((0, parts.early), (1, parts.base)):
        guided, _ = draw(parts.base, tmp_path / f"guided{scale}", *line, scale)
        torch.testing.assert_close(guided, draw(model, tmp_path / f"plain{scale}")[0], atol=1, rtol=0)


def test_a_guide_on_top_of_cfg(parts, tiny_run, tmp_path):
    line = words("--method classifier --guide {classifier} --scale 0 --option cfg=2", parts)
    steered, plain = (
        draw(tiny_run.path, tmp_path / "a", *line),
        draw(tiny_run.path, tmp_path / "b", "--scale", 2),
    )
    torch.testing.assert_close(steered[0], plain[0])


def test_evaluate_sweeps_the_methods_own_strength_and_notices_a_changed_reward(parts, tmp_path):
    reward = shutil.copy(parts.rewards, tmp_path)

    def agreement(*arguments):
        line = (
            "evaluate",
            parts.base,
            "--out",
            tmp_path / "out",
            "--n",
            24,
            "--json",
            "--method",
            *arguments,
        )
        return {cell["scale"]: cell["agreement"] for cell in json.loads(cli(*line))["cells"]}

    assert list(agreement("best-of-n", "--reward", parts.predictor)) == [4, 16, 64]
    line = ("smc", "--reward", f"{reward}:colour", "--scales", "0,4")
    before = agreement(*line)
    assert before[0] < 0.6 < before[4]
    (tmp_path / "rewards.py").write_text(REWARDS.replace("8 *", "-8 *"))
    assert agreement(*line)[4] < 0.2


@pytest.mark.parametrize(
    ("name", "method"), [("classifier", "classifier"), ("predictor", "universal"), ("h", "learned-h")]
)
def test_the_grid_runs_while_a_guide_trains_and_its_export_samples(parts, tmp_path, name, method):
    run = Run(getattr(parts, name))
    assert sorted((r.step, r.protocol.method["name"]) for r in run.results()) == [(30, method), (60, method)]
    cli("export", run.path, "--out", tmp_path / "export")
    images, summary = draw(tmp_path / "export", tmp_path / "out", "--label", "blue")
    assert summary["scale"] == latest_result(run).best.scale
    torch.testing.assert_close(images, draw(run.path, tmp_path / "again", "--label", "blue")[0])


def test_a_guide_keeps_the_base_that_it_was_trained_with(run_copy, tiny_shards, tmp_path):
    guide = train_guide("classifier", run_copy.path, tmp_path / "guide", "evaluation.every=0")
    before = draw(guide.path, tmp_path / "before", n=2)[0]
    train(tiny_shards, run_copy.path, "trainer.max_steps=14", "checkpoint.keep=1", "evaluation.every=0")
    remove(run_copy.checkpoint(12))  # as pruning does
    assert torch.equal(draw(guide.path, tmp_path / "after", n=2)[0], before)
    shutil.rmtree(run_copy.path)
    train(tiny_shards, run_copy.path, "seed=1", "evaluation.every=0")
    with pytest.raises(ss.UserError, match="not the base that this model was trained on"):
        draw(guide.path, tmp_path / "wrong")


def test_the_classifier_logs_accuracy_and_calibration_by_noise_level(parts):
    for figure in ("accuracy", "overconfidence", "brier"):
        assert curve(Run(parts.classifier), f"train/{figure}_by_noise/0.6-0.8")


def test_learned_h_resumes_exactly_and_loads_without_running_its_reward(parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(parts.rewards, tmp_path)
    keys = ("reward=rewards.py:blue", "evaluation.every=0", "optimizer={warmup: 0, decay: 0}")
    whole = train_guide("learned-h", parts.base, tmp_path / "whole", *keys)
    train_guide("learned-h", parts.base, tmp_path / "parts", *keys, "trainer.max_steps=4")
    assert_identical(whole, train_guide("learned-h", parts.base, tmp_path / "parts", *keys))
    assert whole.describe()["config"]["reward"] == f"{tmp_path}/rewards.py:blue"
    (tmp_path / "rewards.py").write_text("raise SystemExit")
    assert draw(whole.path, tmp_path / "out")[1]["figures"]["log_z"] > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method smc", "needs --reward"),
        ("--reward jpeg", "need a --method"),
        ("--method smcc --reward jpeg", "Did you mean 'smc'"),
        ("--method smc --reward jpg", "Did you mean 'jpeg'"),
        ("--method smc --reward {rewards}:bleu", "Did you mean 'blue'"),
        ("--method smc --reward {rewards}", "Name the function"),
        ("--method smc --reward jpeg --option particle=3", "Did you mean 'particles'"),
        ("--method smc --reward jpeg --option normalize=true", "normalize has no effect"),
        ("--method smc --reward jpeg --sampler heun", "always samples by sde"),
        ("--method smc --reward jpeg --interval 1,2", "has no interval"),
        ("--method smc --reward jpeg --label blue", "takes no --label"),
        ("--method best-of-n --reward jpeg --scale 1.5", "whole number"),
        ("--method reward-gradient --reward jpeg", "has no gradient"),
        ("--method classifier --guide {predictor}", "needs a `classifier`"),
        ("--method universal --guide {classifier}", "needs a `predictor`"),
        ("--method autoguidance --guide {h}", "needs a `dsm`"),
    ],
)
def test_mistakes_in_sampling(parts, tmp_path, line, message):
    with pytest.raises(ss.UserError, match=message):
        draw(parts.base, tmp_path, *words(line, parts))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classifier", "needs the key 'base'"),
        ("classifier base=nowhere", "is not a run"),
        ("classifier base={classifier}", "is a guide"),
        ("classifier base={base} data.size=4", "The data has shape"),
        ("classifier base={base} data.conditions=[]", "needs labels"),
        ("learned-h base={base}", "needs the key 'reward'"),
        ("learned-h base={base} reward={predictor}", "h.labels"),
        ("demo base={base}", "no use for 'base'"),
    ],
)
def test_mistakes_in_training(parts, tmp_path, line, message):
    preset, *overrides = words(line, parts)
    with pytest.raises(ss.UserError, match=message):
        cli("train", preset, "--out", tmp_path / "run", *SMALL, *overrides)
    assert not (tmp_path / "run").exists()


def test_a_classifier_from_another_schedule_or_class_set(parts, tiny_shards, tmp_path):
    quick = ("trainer.max_steps=1", "evaluation.every=0")
    other = train(tiny_shards, tmp_path / "vp", "model.schedule=vp", *quick)
    with pytest.raises(ss.UserError, match=r"another schedule.*Flow.*VP"):
        draw(other.path, tmp_path / "out", "--method", "classifier", "--guide", parts.classifier)
    model = ss.load(parts.base)
    model.classes = CLASSES[::-1]
    with pytest.raises(ss.UserError, match="another class set"):
        ss.steering.ClassifierGuidance(model, ss.load(parts.classifier))


def test_guides_of_a_latent_model(parts, tiny_shards, tmp_path):
    """The classifier reads noisy latents; the predictor and rewards read the decoder's pixels."""
    tiny_vae().save_pretrained(tmp_path / "vae")
    quick = ("trainer.max_steps=2", "evaluation.every=0")
    base = train(
        tiny_shards,
        tmp_path / "base",
        f"data.autoencoder={tmp_path}/vae",
        "model.transformer.patch=2",
        *quick,
    )
    for preset, shape in (("classifier", (4, 4, 6)), ("predictor", (3, 8, 12))):
        guide = train_guide(preset, base.path, tmp_path / preset, *quick)
        assert ss.load(guide.path).shape == shape
        assert draw(guide.path, tmp_path / f"by-{preset}", n=2)[0].shape == (2, 3, 8, 12)
    line = words("--method reward-gradient --reward {rewards}:blue --scale", parts)
    plain, blue = (draw(base.path, tmp_path / str(scale), *line, scale)[0] for scale in (0, 30))
    assert ((blue - plain)[:, 2].mean((1, 2)) > (blue - plain)[:, :2].mean((1, 2, 3))).all()
