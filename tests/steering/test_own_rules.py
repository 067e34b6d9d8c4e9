"""The registry, and guidance rules of the user's own."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import scoresteer as ss
from scoresteer.diffusion import Guided
from scoresteer.models.loading import Opened
from scoresteer.models.steering import steerings, sweep_of
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.steering import METHODS
from scoresteer.steering import CFG
from scoresteer.steering.apg import APG
from scoresteer.steering.methods import registered
from tests.support import cli, files_of, latest_result, spawn, train

CPU = torch.device("cpu")
MANUAL = Path(__file__).parents[2] / "docs/steering.md"
RULES = """
import scoresteer as ss

class Louder(ss.steering.CFG):
    convention = "CFG at gain times the scale"
    scales = (0.5, 1.5)

    def __init__(self, base, scale, gain=1, **options):
        super().__init__(base, gain * scale, **options)

class Shifted(ss.diffusion.Guided):
    def __init__(self, base, scale, shift):
        super().__init__(base)
        self.shift = scale * shift

    def forward(self, x, t, condition=None):
        return self.base(x, t, condition) + self.shift

class Holding(ss.diffusion.Guided):
    def __init__(self, base, scale, held):
        super().__init__(base)

class Unscaled(ss.diffusion.Guided):
    pass

def no_denoiser(base, scale):
    return scale
"""


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "rules.py"
    path.write_text(RULES)
    return path


def sweep(model, *arguments, **keywords):
    [how] = steerings(*arguments, **keywords)
    return sweep_of(Opened(model), how, Sampling(**how.sampling_settings({})), CPU)


def images(model, out, *arguments, run=cli):
    run("sample", model, "--out", out, "--n", 3, "--steps", 4, *arguments)
    return files_of(out / "images")


def test_help_lists_the_methods_without_torch():
    script = (
        "from scoresteer.launch.cli import app; import sys; app(['sample', '--help'], standalone_mode=False)"
    )
    shown = spawn("-c", f"{script}; assert 'torch' not in sys.modules", launcher=[sys.executable]).stdout
    assert all(name in "".join(shown.split()) for name in METHODS)


@pytest.mark.parametrize("name", METHODS)
def test_the_manual_has_every_method_and_option(name):
    manual = MANUAL.read_text()
    assert f"`{name}" in manual
    assert all(f"`{key}`" in manual for key in registered(name).option_names)


GRADIENT = {"ramp": "constant", "normalize": False, "repeats": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reward-gradient", GRADIENT),
        ("universal", GRADIENT | {"backward_steps": 0, "backward_rate": 0.1}),
        ("rejection", {"event": False, "bound": None, "budget": 1000}),
        ("importance", {"event": False, "particles": 16}),
        ("best-of-n", {"event": False}),
        ("smc", {"event": False, "particles": 16, "proposal": "base", "tempering": 2, "threshold": 0.5}),
        ("doob", {"event": False, "starts": 8, "rollouts": 64, "rollout_steps": 6}),
    ],
)
def test_methods_keep_the_keys_by_which_stored_results_are_found(mixture, name, options):
    method = sweep(mixture(), name, "jpeg").method
    assert len(method.pop("digest")) == 16
    assert method == {"name": name, "label": None, "cfg": None, **options, "interval": None, "by": "jpeg"}


@pytest.mark.parametrize("methods", [None, [], "cfg", ["cfg"]])
def test_cfg_and_no_method_are_the_models_own_guidance(mixture, methods):
    own = sweep(mixture(), methods)
    assert own.method == {"name": "cfg", "interval": None}
    assert own.has_interval and own.neutral_scale == 1


def test_each_method_gets_what_it_takes():
    names = ["cfg", "smc", "importance", "classifier", "universal"]
    cfg, smc, importance, classifier, universal = steerings(
        names, "jpeg", "run", {"particles": "4", "repeats": 2}
    )
    assert smc.options.particles == importance.options.particles == 4
    assert [each.reward for each in (cfg, smc, classifier, universal)] == [None, "jpeg", None, "jpeg"]
    assert [each.guide for each in (cfg, smc, classifier, universal)] == [None, None, "run", None]
    assert [each.sampler for each in (cfg, smc, importance, classifier)] == [None, "sde", None, "ddim"]
    assert cfg.grid_settings({"n": 9}) == {"n": 9}
    assert smc.grid_settings({}) == {
        "scales": (0.5, 1, 2, 4),
        "sampler": "sde",
        "interval": None,
        "intervals": (),
    }
    assert steerings(["doob", "smc"], "jpeg", "run")[0].method.name == "learned-h"


def test_rules_given_in_python_stay_apart_and_are_never_reused(mixture):
    methods = ["apg", partial(APG, eta=0.5), lambda base, scale: base, lambda base, scale: CFG(base, 2)]
    found = steerings(methods, options={"eta": 1})
    assert [each.label for each in found] == ["apg", "APG(eta=0.5)", "lambda", "lambda 2"]
    sweeps = [sweep_of(Opened(mixture()), each, Sampling(), CPU) for each in found]
    assert [each.reusable for each in sweeps] == [True, False, False, False]
    assert [each.method.get("eta") for each in sweeps] == [1, 0.5, None, None]
    assert len({json.dumps(each.method) for each in sweeps}) == 4
    labels = torch.arange(3)
    expected = ss.sample(APG(mixture(), 3, eta=0.5), 3, labels)
    torch.testing.assert_close(sweeps[1].generate(3, labels, labels), expected)


def test_a_reward_given_in_python_is_never_reused(mixture):
    assert sweep(mixture(), "smc", "jpeg").reusable
    assert not sweep(mixture(), "smc", lambda x: x[:, 0]).reusable


def test_a_file_rule_with_an_object_for_an_option_is_never_reused(mixture, rules):
    """Results record the object's type alone, so two tensors would pass for one."""
    for held, reusable in [([1, 2], True), (torch.ones(2), False), ([torch.ones(2)], False)]:
        found = sweep(mixture(), f"{rules}:Holding", options={"held": held})
        assert found.reusable == reusable


def test_options_are_read_by_the_constructors_types(mixture):
    seen = {}

    class Typed(Guided):
        def __init__(
            self, base, scale, rate: float = 1, name_: str = "", on=False, size=1, pair=None, word=None
        ):
            super().__init__(base)
            seen.update(rate=rate, name_=name_, on=on, size=size, pair=pair, word=word)

    given = {"rate": "1e-3", "name_": "007", "on": "true", "size": "0.5", "pair": "1,2", "word": "soft"}
    assert not sweep(mixture(), Typed, options=given).has_interval
    assert seen == {"rate": 0.001, "name_": "007", "on": True, "size": 0.5, "pair": (1, 2), "word": "soft"}


def test_a_file_rule_takes_options_and_the_interval_on_one_rank_or_two(tiny_run, rules, tmp_path):
    interval = "--interval", "0.5,5"
    own = "--method", f"{rules}:Louder", "--option", "gain=2", *interval
    expected = images(tiny_run.path, tmp_path / "cfg", "--scale", 3, *interval, "--batch-size", 1)
    assert expected != images(tiny_run.path, tmp_path / "everywhere", "--scale", 3, "--batch-size", 1)
    assert images(tiny_run.path, tmp_path / "one", *own, "--batch-size", 1) == expected
    assert (
        images(tiny_run.path, tmp_path / "two", *own, "--batch-size", 1, "--devices", 2, run=spawn)
        == expected
    )
    summary = json.loads((tmp_path / "two/samples.json").read_text())
    assert summary["convention"] == "CFG at gain times the scale"
    assert summary["method"].items() >= {"name": "Louder", "gain": 2, "by": "rules.py:Louder"}.items()


def test_an_edited_rule_is_scored_again_and_its_results_run_no_code(run_copy, rules, tmp_path):
    headline = latest_result(run_copy).protocol

    def distance():
        line = (
            "evaluate",
            run_copy.path,
            "--method",
            f"{rules}:Shifted",
            "--option",
            "shift=0.5",
            "--scales",
            1,
        )
        return json.loads(cli(*line, "--json"))["cells"][0]["distance"]

    before = distance()
    rules.write_text(RULES.replace("scale * shift", "-scale * shift"))
    assert distance() != before
    rules.write_text("raise SystemExit")
    assert ss.write_samples(run_copy.path, tmp_path / "out", n=1).method == headline.method


@pytest.mark.parametrize(
    "source",
    [
        "from tuning.gains import GAIN\nrule = lambda base, scale: base",
        "def rule(base, scale):\n    from tuning import gains\n    return base",
        "import tuning\nrule = lambda base, scale: base",
    ],
    ids=["constant", "inside a function", "indirect"],
)
def test_a_rules_results_are_tied_to_the_modules_that_it_imports(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning/__init__.py").write_text("from .gains import GAIN")
    (tmp_path / "rule.py").write_text(source)

    def digest(gain):
        (tmp_path / "tuning/gains.py").write_text(f"GAIN = {gain}")
        return steerings(f"{tmp_path}/rule.py:rule")[0].identity["digest"]

    try:
        first = digest(1)
        assert digest(1) == first
        with pytest.raises(ss.UserError, match=r"gains\.py has been edited"):
            digest(2)  # this process would still run the old module
        monkeypatch.setattr("scoresteer.networks.imports._first_read", {})  # as in a new process
        assert digest(2) != first
    finally:
        sys.modules.pop("tuning", None)
        sys.modules.pop("tuning.gains", None)


def test_a_rule_that_needs_the_null_condition_is_refused_without_one(tiny_shards, tmp_path):
    keys = "loss.condition_dropout=0", "trainer.max_steps=1", "evaluation.every=0"
    run = train(tiny_shards, tmp_path / "run", *keys)
    with pytest.raises(ss.UserError, match="trained with condition dropout"):
        ss.write_samples(run.path, tmp_path / "out", method="apg", scale=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{rules}", "Name the class too"),
        ("{rules}x.py:Louder", "does not exist"),
        ("{rules}:Loud", "Did you mean 'Louder'"),
        ("{rules}:Unscaled", r"cannot be built as Unscaled\(base, scale\)"),
        ("{rules}:no_denoiser", "gave a float, not a denoiser"),
        ("{rules}:Shifted", "needs --option shift=VALUE"),
        ("{rules}:Shifted --option shift=1 --interval 1,2", "has no interval"),
        ("{rules}:Louder --option gian=2", "Did you mean 'gain'"),
        ("{rules}:Louder --option gain", "write KEY=VALUE"),
        ("{rules}:Louder --reward jpeg", "--reward has no effect on --method Louder"),
        ("cfg --guide run", "--guide has no effect"),
        ("cfg --option eta=1", "eta has no effect"),
        ("doob --guide run --reward jpeg", "--reward has no effect on --method doob beside --guide"),
        ("doob --guide run --option rollouts=2", "rollouts has no effect"),
    ],
)
def test_mistakes(tiny_run, rules, tmp_path, line, message):
    with pytest.raises(ss.UserError, match=message):
        images(tiny_run.path, tmp_path / "out", "--method", *line.format(rules=rules).split())
    assert not (tmp_path / "out").exists()


def test_the_manuals_rule_runs(tiny_run, tmp_path):
    source = MANUAL.read_text().partition("# clipped.py")[2].partition("```")[0]
    (tmp_path / "clipped.py").write_text(source)
    arguments = {"method": f"{tmp_path}/clipped.py:Clipped", "options": {"limit": "0.5"}, "sampler": "ddim"}
    samples = ss.write_samples(tiny_run.path, tmp_path / "out", n=4, npz=True, **arguments)
    pixels = np.load(samples.folder / "samples.npz")["arr_0"]
    assert samples.scale == 2 and (pixels.min(), pixels.max()) == (64, 191)


class Grey(CFG):
    def forward(self, x, t, condition=None):
        return super().forward(x, t, condition).mean(1, keepdim=True)


class Misspelt(Guided):
    def __init__(self, base, scale):
        super().__init__(base)


def test_a_rule_that_gives_no_estimate_of_the_samples_shape_is_refused(mixture):
    with pytest.raises(ss.UserError, match=r"Grey returned shape \(4, 1\) for samples of shape \(4, 2\)"):
        ss.sample(Grey(mixture(), 2), 4)
    with pytest.raises(NotImplementedError, match=r"Misspelt defines no forward"):
        ss.sample(Misspelt(mixture(), 2), 4)


def test_a_reward_is_opened_once_for_all_variants(tiny_run, tmp_path):
    log = tmp_path / "opened"
    (tmp_path / "reward.py").write_text(
        f"with open({str(log)!r}, 'a') as log: log.write('x')\ndef red(x): return x[:, 0].mean((1, 2))"
    )
    reward = f"{tmp_path}/reward.py:red"
    ss.evaluate(tiny_run.path, out=tmp_path, methods="best-of-n", reward=reward, scales=2, steps=[1, 2], n=6)
    assert log.read_text() == "x"


def test_a_method_may_be_a_path(rules):
    [alone] = steerings(Path(f"{rules}:Louder"))
    [listed] = steerings([Path(f"{rules}:Louder")])
    assert alone.identity == listed.identity == steerings(f"{rules}:Louder")[0].identity
    with pytest.raises(ss.UserError, match="Name the class too"):
        steerings(rules)
