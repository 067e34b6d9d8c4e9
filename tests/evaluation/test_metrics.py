import math

import pytest
import torch
import torch_fidelity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric
from torchmetrics.image.fid import FrechetInceptionDistance

import scoresteer as ss
from scoresteer.evaluation.data import choose
from scoresteer.evaluation.features import DINOv2, Inception
from scoresteer.evaluation.metrics import frechet_distance, inception_score, square_root
from scoresteer.evaluation.pairs import precision_and_recall
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import Reference, reference
from scoresteer.pixels import to_pixels


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_frechet_distance_of_known_gaussians():
    """In two dimensions tr (S R^2)^1/2 = sqrt(tr(S R^2) + 2 sqrt(det(S R^2)))."""
    x = normal(5000, 2) @ normal(2, 2, seed=1) + 1
    mean, covariance = torch.tensor([0.5, -1.0]).double(), torch.tensor([[2.0, 0.7], [0.7, 1.0]]).double()
    product = x.T.cov() @ covariance
    exact = (
        (x.mean(0) - mean).square().sum()
        + x.T.cov().trace()
        + 3
        - 2 * (product.trace() + 2 * product.det().sqrt()).sqrt()
    )
    assert frechet_distance(x, mean, square_root(covariance)).value == pytest.approx(exact.item())


def test_finite_with_fewer_samples_than_features():
    x = normal(5, 64)
    distance = frechet_distance(x, x.mean(0), square_root(x.T.cov()))
    assert distance.value == pytest.approx(0, abs=1e-4) and math.isfinite(distance.error())


def test_the_gram_form_equals_the_covariance_form():
    x, real = normal(12, 30), normal(10, 30, seed=1)
    narrow = square_root(real.T.cov())
    padded = torch.nn.functional.pad(narrow, (0, 21))  # the same covariance, by more columns than samples
    by_covariance, by_gram = (frechet_distance(x, real.mean(0), root) for root in (narrow, padded))
    assert narrow.shape == (30, 9) and by_gram.value == pytest.approx(by_covariance.value)
    torch.testing.assert_close(by_gram.influence, by_covariance.influence, rtol=1e-5, atol=1e-5)


def test_kid_precision_and_recall_equal_torch_fidelitys():
    """1,500 samples take several blocks. With one subset of everything, its KID is not random."""
    fake, real = (0.9 * normal(1500, 12) + 0.3).float(), normal(1500, 12, seed=1).float()
    judge = Reference.of(real.mean(0).double(), real.T.cov().double(), real)
    ours = judge.scores(fake, fake[:, :0], torch.full((1500,), -1), False)
    kid = kid_features_to_metric(fake, real, kid_subsets=1, kid_subset_size=1500, verbose=False)
    shares = prc_features_to_metric(fake, real, verbose=False)
    assert ours.kid == pytest.approx(kid["kernel_inception_distance_mean"], rel=1e-4)
    assert (ours.precision, ours.recall) == pytest.approx((shares["precision"], shares["recall"]), abs=1e-6)
    assert 0.5 < ours.recall < ours.precision - 0.05


def test_recalls_influences_are_the_jackknifes():
    fake, real = normal(40, 3).float(), 1.5 * normal(90, 3, seed=1).float()

    def recall(x):
        return precision_and_recall(x, real, torch.zeros(90))[1]

    without = torch.tensor([recall(fake[torch.arange(40) != i]).value for i in range(40)]).double()
    torch.testing.assert_close(recall(fake).influence, 39 * (recall(fake).value - without), rtol=0, atol=1e-5)


def test_inception_score_counts_the_classes_in_any_order():
    logits = 1e4 * torch.eye(11)[torch.arange(10_000) // 1000]  # sorted by class, and one class is never seen
    assert inception_score(logits)[0].value == pytest.approx(10, rel=0.01)
    assert inception_score(torch.zeros(100, 7))[0].value == pytest.approx(1)


def test_pixels_are_clamped_and_rounded():
    assert to_pixels(torch.tensor([-1.2, -1, 0.999, 1.02])).tolist() == [0, 0, 255, 255]
    with pytest.raises(ss.UserError, match="NaN"):
        to_pixels(torch.tensor([torch.nan]))


def seeded_inception(path, images):
    """Random weights whose batch norms are fitted to the images, so that features neither die nor explode."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, path)
        torch.manual_seed(0)
        network = FeatureExtractorInceptionV3("inception", ["logits_unbiased"], path)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.fill_(1.0)  # mostly linear, or a random network this deep would amplify rounding
    (logits,) = network.train()(images)
    network.fc.weight *= 2 / logits.std(0).mean()
    torch.save(network.state_dict(), path)
    return str(path)


class Images(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


def test_fid_and_is_equal_torch_fidelitys_and_torchmetrics(tiny_shards, tmp_path):
    data = ss.ShardDataModule(tiny_shards)
    pool, _ = data.images(torch.arange(72))
    real, fake = pool[choose(72, 10)], 255 - pool[:20] // 2
    weights = seeded_inception(tmp_path / "inception.pth", torch.cat([real[:4], fake[:4]]))
    features = Inception(weights)
    values, logits = features.extract(fake)
    assert (values.std(0) > 1e-3).float().mean() > 0.9
    ours = reference(data, features, 10, carry_on).scores(values, logits, torch.full((20,), -1), False)

    options = {
        "feature_extractor_weights_path": weights,
        "cuda": False,
        "verbose": False,
        "save_cpu_ram": True,
    }
    theirs = torch_fidelity.calculate_metrics(
        input1=Images(fake), input2=Images(real), fid=True, isc=True, **options
    )
    metric = FrechetInceptionDistance(feature_extractor_weights_path=weights, antialias=False)
    metric.update(real, real=True)
    metric.update(fake, real=False)
    torchmetrics = metric.compute().item()
    assert ours.distance > 1 and ours.score > 1.05
    assert ours.distance == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert ours.score == pytest.approx(theirs["inception_score_mean"], rel=1e-4)
    assert ours.distance == pytest.approx(torchmetrics, rel=1e-4)


def test_inception_weights_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(Trap(), tmp_path / "trap.pth")
    with pytest.raises(ss.UserError, match=r"evaluation\.weights"):
        Inception(str(tmp_path / "trap.pth"))
    assert not (tmp_path / "sprung").exists()


def test_dinov2_judges_labels_through_a_probe_and_ignores_autocast(tiny_shards):
    data, features = ss.ShardDataModule(tiny_shards), DINOv2("facebook/dinov2-small")
    images, labels = data.images(torch.arange(6))
    values, logits = features.extract(images)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(features.extract(images[:1])[0], values[:1], atol=1e-4, rtol=1e-4)
    real = reference(data, features, 18, carry_on)
    assert real.scores(values, logits, labels, False).agreement == 1
    assert real.scores(values, logits, (labels + 1) % 3, False).agreement == 0
