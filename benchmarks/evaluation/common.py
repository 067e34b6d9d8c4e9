"""What the evaluation benchmarks share: a trained model, Inception weights, and torchmetrics' two metrics."""

from unittest import mock

import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image import FrechetInceptionDistance, InceptionScore
from torchmetrics.image.fid import NoTrainInceptionV3

import scoresteer as ss
from benchmarks.common import OUT, demo_run
from scoresteer.models.data import open_data
from scoresteer.settings.data import BUNDLED, Data

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SCALES = (1, 1.25, 1.5, 1.75, 2, 2.5, 3)


def demo_data():
    return open_data(Data(path=BUNDLED))


def demo():
    """Return the demo's model and its data."""
    return ss.load(demo_run(), device=DEVICE), demo_data()


def inception_weights(images):
    """Return a file of seeded weights, with batch norms fitted to the images. They cost what real ones do."""
    path = OUT / "seeded-inception.pth"
    if not path.exists():
        torch.manual_seed(0)
        with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
            network = FeatureExtractorInceptionV3("inception", ["logits_unbiased"], path)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.bias.fill_(1.0)
        (logits,) = network.train()(images.expand(-1, 3, -1, -1))
        network.fc.weight *= 2 / logits.std(0).mean()
        OUT.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    return str(path)


def torchmetrics_pair(weights):
    """Return its FID and IS, with the reference resize. They keep the real images' statistics when reset."""
    options = {"feature_extractor_weights_path": weights, "antialias": False}
    logits = NoTrainInceptionV3("inception", ["logits_unbiased"], **options)
    fid = FrechetInceptionDistance(reset_real_features=False, **options)
    return fid.to(DEVICE), InceptionScore(logits).to(DEVICE)
