"""Networks that turn images into the features which the metrics compare."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.errors import UserError, require
from scoresteer.evaluation.classifier import SmallClassifier, trained_weights
from scoresteer.evaluation.data import Images
from scoresteer.networks.modes import evaluating
from scoresteer.networks.weights import digest
from scoresteer.pixels import from_pixels, to_pixels

DINOV2 = "facebook/dinov2-large"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, which move features by about a percent: a visible change in FID."""
    matmul = torch.backends.cuda.matmul
    convolution = torch.backends.cudnn
    before = (matmul.allow_tf32, convolution.allow_tf32)
    matmul.allow_tf32 = False
    convolution.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False), torch.no_grad():
            yield
    finally:
        matmul.allow_tf32, convolution.allow_tf32 = before


def as_pixels(images: Tensor) -> Tensor:
    """Return images (N, C, H, W) as uint8. Floats are read as [-1, 1], and clamped and rounded."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise UserError(f"Images should have the shape (N, 1 or 3, H, W); got {tuple(images.shape)}.")
    if images.is_floating_point():
        return to_pixels(images.detach())
    if images.dtype != torch.uint8:
        raise UserError(f"Images should be uint8, or floats in [-1, 1]; got {images.dtype}.")
    return images


def with_channels(pixels: Tensor, channels: int) -> Tensor:
    """Return uint8 images (B, 1 or 3, H, W) in colour by repeating, or in grey by the luma weights."""
    if pixels.shape[1] == 3 and channels == 1:
        red, green, blue = pixels.split(1, dim=1)
        return (0.299 * red + 0.587 * green + 0.114 * blue).round().byte()
    return pixels.expand(-1, channels, -1, -1)


class Features(nn.Module):
    """A feature extractor: uint8 images (B, C, H, W) -> features (B, D) and logits (B, K). K may be 0."""

    name: str
    batch_on_cpu = 8  # larger batches of a large network fall out of the cache
    knows_classes = False  # whether the logits are over the data's own classes
    channels = 3  # of the images that it was made for

    @cached_property
    def digest(self) -> str:
        return digest(self.state_dict())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def extract(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and logits of any number of images, on this network's device."""
        device = self.device
        with full_precision(device):
            batches = images.split(self.batch_on_cpu if device.type == "cpu" else 256)
            features, logits = zip(*(self(batch.to(device)) for batch in batches), strict=True)
        return torch.cat(features), torch.cat(logits)


class Inception(Features):
    """torch-fidelity's port of the network behind FID and IS, with its TensorFlow resize."""

    name = "inception"

    def __init__(self, weights: str | None = None) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

        super().__init__()
        try:
            if weights:
                state = torch.load(Path(weights).expanduser(), map_location="cpu", weights_only=True)
            else:
                state = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, weights_only=True)
            vetted = io.BytesIO()  # torch-fidelity would unpickle whatever a file holds
            torch.save(state, vetted)
            vetted.seek(0)
            self.network = FeatureExtractorInceptionV3(self.name, ["2048", "logits_unbiased"], vetted)
        except (OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError) as error:
            reason = str(error).partition("\n")[0][:120]
            raise UserError(
                f"Could not load the Inception weights from {weights or 'their download'} ({reason}). Set "
                f"evaluation.weights (--weights) to a copy of {URL_INCEPTION_V3}, or choose other features."
            ) from error
        self.network.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(with_channels(images, 3))


class DINOv2(Features):
    """The class token of DINOv2 on bicubic 224-pixel images (Stein et al., 2023, who use the large model)."""

    name = "dinov2"

    def __init__(self, weights: str | None = None) -> None:
        super().__init__()
        source = weights or DINOV2
        loader = require("transformers", "pretrained").AutoModel
        try:
            self.network = loader.from_pretrained(
                source, use_safetensors=True, trust_remote_code=False
            ).float()
        except OSError as error:
            raise UserError(
                f"Could not load {source!r}. Set evaluation.weights to a DINOv2 hub id or folder."
            ) from error

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = F.interpolate(images / 255, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
        mean = x.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)  # ImageNet's
        std = x.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        features = self.network((x - mean) / std).last_hidden_state[:, 0]
        return features, features[:, :0]


class Classifier(Features):
    """The last hidden layer of a small classifier that is trained on the real data."""

    name = "classifier"
    batch_on_cpu = 128
    knows_classes = True

    def __init__(self, data: Images, device: torch.device) -> None:
        super().__init__()
        if len(data.info.classes) < 2:
            raise UserError("The classifier features need real images of two or more classes. Try dinov2.")
        self.channels = data.info.image_shape[0]
        self.network = SmallClassifier(self.channels, len(data.info.classes))
        self.network.load_state_dict(ranks.first(lambda: trained_weights(data, device)))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(from_pixels(images))


class OwnFeatures(Features):
    """A user's function or module: uint8 images (B, C, H, W) -> features (B, D), or those and logits."""

    name = "own"
    batch_on_cpu = 256
    anchor: Tensor

    def __init__(self, function: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # a function has no device

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with evaluating(self):
            output = self.function(images)
        features, logits = output if isinstance(output, tuple) else (output, images.new_empty(len(images), 0))
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == len(images)):
            raise UserError("A feature extractor should return features (B, D), or those and logits (B, K).")
        return features.float(), logits.float()


def load_features(name: str, weights: str | None, data: Images | None, device: torch.device) -> Features:
    """Return the named feature extractor, or raise; never another. Every rank must call it."""
    features: Features
    if name == "classifier":
        if data is None:
            raise UserError("The classifier features are trained on real images, and the reference has none.")
        features = Classifier(data, device)
    else:
        kind = {"inception": Inception, "dinov2": DINOv2}[name]
        features = ranks.leading(lambda: kind(weights))
    return features.to(device).eval().requires_grad_(False)
