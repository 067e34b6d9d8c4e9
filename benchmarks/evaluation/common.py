"""What the evaluation benchmarks share: a trained model, Inception weights, and torchmetrics' two metrics."""

import subprocess
import sys
from unittest import mock

import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image import FrechetInceptionDistance, InceptionScore
from torchmetrics.image.fid import NoTrainInceptionV3

from benchmarks.common import OUT
from scoresteer.networks.hardware import keep_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
keep_freed_memory()  # as the commands do; here it serves the peers too
SCALES = (1, 1.25, 1.5, 1.75, 2, 2.5, 3)


def demo():
    """The demo's run, trained on first use, and its data."""
    from scoresteer.models.data import open_data
    from scoresteer.models.loading import open_model

    if not (run := OUT / "demo").exists():
        subprocess.run([sys.executable, "-m", "scoresteer", "demo", "--out", run], check=True)
    opened = open_model(run, None, DEVICE)
    return opened, open_data(opened.config.data)


def inception_weights(images):
    """Seeded weights, with batch norms fitted to the images. The work is that of the published weights."""
    if not (path := OUT / "seeded-inception.pth").exists():
        torch.manual_seed(0)
        with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
            network = FeatureExtractorInceptionV3("inception", ["logits_unbiased"], path)
        for layer in (layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
            layer.momentum = 1.0
            layer.bias.fill_(1.0)
        (logits,) = network.train()(images.expand(-1, 3, -1, -1))
        network.fc.weight *= 2 / logits.std(0).mean()
        torch.save(network.state_dict(), path)
    return str(path)


def torchmetrics_pair(weights):
    """Its FID and IS, with the reference resize. They keep the real images' statistics when reset."""
    options = {"feature_extractor_weights_path": weights, "antialias": False}
    logits = NoTrainInceptionV3("inception", ["logits_unbiased"], **options)
    fid = FrechetInceptionDistance(reset_real_features=False, **options)
    return fid.to(DEVICE), InceptionScore(logits).to(DEVICE)
