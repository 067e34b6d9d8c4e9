"""Our figures as torchmetrics Metrics, and users' metrics as columns of the grid."""

import json

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.image import TotalVariation
from torchmetrics.image.fid import FrechetInceptionDistance

import scoresteer as ss
from scoresteer.callbacks.retention import to_keep
from scoresteer.records.display.words import caption, verdict
from scoresteer.records.ranking import own_results
from scoresteer.records.result import Result
from scoresteer.settings.job import Checkpoint
from tests.support import cli, own_trainer, run_as_two_ranks, spawn

KINDS = {
    "distance": "FrechetDistance",
    "kid": "KernelDistance",
    "precision": "Precision",
    "recall": "Recall",
    "score": "InceptionScore",
}
FILE = '''
import torch, torchmetrics

def contrast(images):
    return images.flatten(1).std(1)

class Contrast(torchmetrics.Metric):
    """A list state with no reduction, which hangs if ranks sync it after unequal updates."""
    higher_is_better = False

    def __init__(self):
        super().__init__()
        self.add_state("seen", [], dist_reduce_fx=None)

    def update(self, images):
        self.seen.append(contrast(images / 127.5 - 1))

    def compute(self):
        return torch.cat(self.seen).mean()
'''
RANKS = """
import sys, torch, torch.distributed as dist, scoresteer as ss

def run(rank):
    torch.manual_seed(0)
    real, fake = torch.randint(256, (2, 40, 3, 2, 2), dtype=torch.uint8)
    extract = lambda x: (x.flatten(1) / 255, x.flatten(1) / 50)
    for kind in ss.metrics.__all__:
        metric = getattr(ss.metrics, kind)(extract).to(torch.bfloat16)
        if rank in (None, 0):
            for part in real.split(7):
                metric.update(part, real=True)
            metric.update(fake[:9], real=False)
        yield metric.compute().item()  # rank 1 has had no update
        if rank in (None, 1):
            for part in fake[9:].split(4):
                metric.update(part, real=False)
        yield metric.compute().item()

alone = list(run(None))
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
torch.testing.assert_close(list(run(dist.get_rank())), alone)
dist.destroy_process_group()
"""


def contrast(images):
    return images.flatten(1).std(1)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    return tmp_path / "mine.py"


def test_our_metrics_equal_the_grids_figures(tiny_run, tiny_shards, tmp_path):
    data = ss.ShardDataModule(tiny_shards)
    metrics = {
        f"my {name}": getattr(ss.metrics, kind)("classifier", data=data) for name, kind in KINDS.items()
    }
    result = ss.evaluate(tiny_run.path, metrics=metrics, n=40, batch_size=16, out=tmp_path)
    for cell in result.cells:
        assert cell.metrics == {f"my {name}": pytest.approx(getattr(cell, name), rel=1e-4) for name in KINDS}
    assert not any(metric.update_called for metric in metrics.values())


def test_our_metrics_sync_after_unequal_updates_or_none(tmp_path):
    run_as_two_ranks(RANKS, tmp_path / "store")


def test_our_metrics_are_logged_by_lightning_and_stay_out_of_checkpoints(tiny_shards):
    data = ss.ShardDataModule(tiny_shards)
    pixels, _ = data.images(torch.arange(72))

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection(
                {name: getattr(ss.metrics, kind)("classifier", data=data) for name, kind in KINDS.items()}
            )

        def validation_step(self, batch):
            self.metrics.update(batch, real=True)
            self.metrics.update(batch // 2, real=False)
            self.log_dict(self.metrics)

    module = Module()
    trainer = own_trainer()
    expected = ss.score(pixels // 2, data, features="classifier")
    for _ in range(2):
        [logged] = trainer.validate(module, DataLoader(pixels, 20), verbose=False)
        assert logged == {name: pytest.approx(getattr(expected, name), rel=1e-4) for name in KINDS}
    assert not module.state_dict() and not list(module.parameters())


def test_a_metric_can_keep_its_real_images_and_says_what_it_lacks():
    images = torch.rand(8, 1, 2, 2) * 2 - 1
    metric = ss.metrics.FrechetDistance(lambda x: x.flatten(1), reset_real_features=False)
    metric(images, real=False)
    with pytest.raises(ss.UserError, match="at least 2 real images"):
        metric.compute()
    metric.update(images, real=True)
    metric.reset()
    metric.update(images, real=False)
    assert metric.compute() == pytest.approx(0, abs=1e-3)
    with pytest.raises(ss.UserError, match="needs logits"):
        ss.metrics.InceptionScore(lambda x: x.flatten(1)).update(images)


def test_a_function_is_paired_and_ranks_in_its_own_direction(tiny_run, tmp_path):
    def flatness(images, labels):
        assert labels.shape == (len(images),) and -1 <= images.min() < 0
        return contrast(images)

    flatness.higher_is_better = False
    metrics = {"score_<b>": contrast, "flatness": flatness}
    highest, lowest = (ss.evaluate(tiny_run.path, metrics=metrics, rank_by=k, out=tmp_path) for k in metrics)
    values = [cell.metrics["flatness"] for cell in lowest.cells]
    assert (lowest.value(lowest.best), highest.value(highest.best)) == (min(values), max(values))
    difference, margin = highest.gap(highest.rivals[0])
    assert difference == pytest.approx(max(values) - min(values)) and margin > 0
    low, high = highest.best.ci95["score_<b>"]
    assert (low + high) / 2 == pytest.approx(max(values)) and "higher is better" in caption(highest)
    assert "score_&lt;b&gt;" in highest._repr_html_() and "<b>" not in highest.report.read_text()


def test_torchmetrics_own_fid_gets_real_images_and_has_no_interval(tiny_run, tmp_path):
    class Means(torch.nn.Module):
        num_features = 3

        def forward(self, images):
            return images.double().mean((2, 3))

    metrics = {
        "theirs": FrechetInceptionDistance(Means()),
        "scaled": FrechetInceptionDistance(Means(), normalize=True),
        "ours": ss.metrics.FrechetDistance(Means()),
    }
    result = ss.evaluate(tiny_run.path, metrics=metrics, rank_by="theirs", out=tmp_path)
    for cell in result.cells:
        assert cell.metrics["theirs"] == pytest.approx(cell.metrics["ours"], rel=1e-4)
        assert cell.metrics["theirs"] == pytest.approx(cell.metrics["scaled"] * 255**2, rel=1e-4)
    assert result.gap(result.rivals[0])[1] is None and "theirs" not in result.best.ci95
    assert "no interval" in verdict(result) and "no interval for theirs, scaled, ours" in caption(result)


def test_a_search_feeds_a_metric_each_sample_once(tiny_run, code, tmp_path):
    metrics = [f"{code}:contrast", f"{code}:Contrast"]
    options = {"scales": [1, 3, 9, 30], "n": 250, "steps": 1, "search": True, "out": tmp_path / "out"}
    result = ss.evaluate(tiny_run.path, metrics=metrics, rank_by="Contrast", **options)
    assert any(cell.dropped_at for cell in result.cells)
    for cell in result.cells:
        assert cell.metrics["Contrast"] == pytest.approx(cell.metrics["contrast"], rel=1e-5)
    assert result.best.metrics["Contrast"] == min(cell.metrics["Contrast"] for cell in result.cells)


def test_two_ranks_give_the_figures_of_one(tiny_run, code, tmp_path):
    """Of 13 samples in batches of 3, one rank draws two batches and the other three."""
    command = ["evaluate", tiny_run.path, "--batch-size", 3, "--rank-by", "Contrast", "--json"]
    command += ["--metric", f"{code}:contrast", "--metric", f"{code}:Contrast"]
    command += ["--method", "cfg", "--method", "apg", "--scales", 2]
    alone = Result(**json.loads(cli(*command, "--out", tmp_path / "one")))
    shared = Result(**json.loads(spawn(*command, "--out", tmp_path / "two", "--devices", 2).stdout))
    for one, two in zip(alone.cells, shared.cells, strict=True):
        assert two.metrics == pytest.approx(one.metrics, rel=1e-3)
        assert two.metrics_error == pytest.approx(one.metrics_error, rel=1e-2)


def test_a_file_is_reused_until_it_changes(run_copy, code):
    def evaluate():
        return ss.evaluate(run_copy.path, metrics=f"{code}:contrast", scales=[2])

    first = evaluate()
    assert evaluate().updated == first.updated
    code.write_text(FILE.replace(".std(1)", ".std(1) + 1"))
    assert evaluate().best.metrics["contrast"] == pytest.approx(first.best.metrics["contrast"] + 1)


def test_another_ranking_changes_nothing_about_the_run(run_copy, tmp_path):
    before = own_results(run_copy)
    result = ss.evaluate(run_copy.path, rank_by="kid", scales=[5, 7], n=30, step=8)
    ss.evaluate(run_copy.path, rank_by="kid", scales=[5, 7], n=30)
    assert result.best.kid == min(cell.kid for cell in result.cells)
    assert own_results(run_copy) == before and to_keep([4, 8, 12], [result], Checkpoint(keep=1)) == {12}
    drawn = json.loads(cli("sample", run_copy.path, "--out", tmp_path / "samples", "--n", 1, "--json"))
    assert drawn["scale"] == before[-1].best.scale


def test_the_callback_ranks_by_a_metric(tiny_run, tiny_shards, tmp_path):
    options = {"features": "classifier", "n": 6, "steps": 1, "scales": [1, 2]}
    callback = ss.GuidanceGrid(tmp_path, metrics=[contrast], rank_by="contrast", **options)
    trainer = own_trainer(max_steps=1, callbacks=[callback])
    module = ss.ConditionalDSM(ss.load(tiny_run.path).train().requires_grad_())
    trainer.fit(module, datamodule=ss.ShardDataModule(tiny_shards, batch_size=4))
    highest = max(cell.metrics["contrast"] for cell in callback.result.cells)
    assert trainer.callback_metrics["eval/contrast"] == pytest.approx(highest)
    again = ss.evaluate(module.averaged(), data=tiny_shards, **options)
    assert again.cells[0].distance == pytest.approx(callback.result.cells[0].distance, rel=1e-4)


class NeedsTargets(Metric):
    def update(self, predictions, targets): ...

    def compute(self): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank_by": "kdi"}, "Did you mean 'kid'"),
        ({"rank_by": "control error"}, "give no 'control error'"),
        ({"metrics": {"recall": contrast}}, "already has a column"),
        ({"metrics": {"m": MeanMetric()}, "rank_by": "m"}, "higher_is_better"),
        ({"metrics": [NeedsTargets]}, "images alone"),
        ({"metrics": [lambda images: images.mean()]}, "one value for each image"),
        ({"metrics": [lambda images: contrast(images) / 0]}, "NaN or infinite"),
        ({"metrics": "contrast"}, r"file\.py:name"),
    ],
)
def test_wrong_metrics_are_refused(tiny_run, tmp_path, arguments, message):
    with pytest.raises(ss.UserError, match=message):
        ss.evaluate(tiny_run.path, out=tmp_path, **arguments)


class Brightness(MeanMetric):
    """It states its range as torchmetrics' CLIP-IQA does."""

    data_range = 2.0

    def update(self, images):
        super().update(images / self.data_range)


def test_metrics_that_need_floats_are_given_floats(tiny_run, tmp_path):
    def variation(images):
        return 127.5 * (images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3)))

    metrics = {
        "variation": TotalVariation(reduction="mean"),
        "true variation": variation,
        "brightness": Brightness(),
        "true brightness": lambda images: images.mean((1, 2, 3)) / 2 + 0.5,
    }
    found = ss.evaluate(tiny_run.path, metrics=metrics, out=tmp_path).best.metrics
    assert found["variation"] == pytest.approx(found["true variation"], rel=1e-4)
    assert found["brightness"] == pytest.approx(found["true brightness"], rel=1e-4)


def test_real_images_that_a_metric_has_kept_stay_out_of_the_grid(tiny_run, tiny_shards, tmp_path):
    data = ss.ShardDataModule(tiny_shards)
    metric = ss.metrics.FrechetDistance("classifier", data=data, reset_real_features=False)
    metric.update(torch.zeros(30, 3, 8, 12), real=True)
    best = ss.evaluate(tiny_run.path, metrics={"mine": metric}, out=tmp_path).best
    assert best.metrics["mine"] == pytest.approx(best.distance, rel=1e-4)
    assert metric.real and not metric.reset_real_features
