import math

import pytest
import torch
import torch_fidelity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image.fid import FrechetInceptionDistance

import scoresteer as ss
from scoresteer.evaluation.data import choose, to_pixels
from scoresteer.evaluation.features import DINOv2, Inception
from scoresteer.evaluation.metrics import frechet_distance, inception_score, square_root
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import reference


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
    assert frechet_distance(x, mean, square_root(covariance), torch.zeros(5000))[0] == pytest.approx(
        exact.item()
    )


def test_the_standard_error_is_the_spread_over_seeds():
    labels, centres = torch.arange(600) % 3, 3 * normal(3, 8, seed=999)
    root = square_root(centres.T.cov(correction=0) + torch.eye(8))
    draws = [
        frechet_distance(centres[labels] + 1.5 * normal(600, 8, seed=s) + 0.3, centres.mean(0), root, labels)
        for s in range(200)
    ]
    distances, errors = torch.tensor(draws).T
    assert errors.mean().item() == pytest.approx(distances.std().item(), rel=0.2)


def test_finite_with_fewer_samples_than_features():
    x = normal(5, 64)
    distance, error = frechet_distance(x, x.mean(0), square_root(x.T.cov()), torch.arange(5))
    assert distance == pytest.approx(0, abs=1e-4) and math.isfinite(error)


def test_inception_score_counts_the_classes_in_any_order():
    logits = 1e4 * torch.eye(11)[torch.arange(10_000) // 1000]  # sorted by class, and one class is never seen
    assert inception_score(logits)[0] == pytest.approx(10, rel=0.01)
    assert inception_score(torch.zeros(100, 7))[0] == pytest.approx(1)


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
    print(ours, theirs, torchmetrics)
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
