"""Rewards from pretrained vision models, on the Hugging Face hub or in a folder. timm's load the same way."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate

from scoresteer.errors import require
from scoresteer.networks.frozen import Frozen
from scoresteer.steering.likelihood import Likelihood
from scoresteer.steering.reward import Reward
from scoresteer.steering.rewards.pixels import check_images, read_image


class Vision(Frozen):
    """A frozen model's `output` for images in [-1, 1], with its preprocessing made differentiable."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, loader: str, output: str) -> None:
        super().__init__(name)
        transformers = require("transformers", "pretrained")
        with self.loading("vision model"):
            self.model, report = getattr(transformers, loader).from_pretrained(
                self.name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            if report["missing_keys"]:
                raise ValueError(f"it has no trained weights for its {output}")
            processor = transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        if timm := getattr(processor, "data_config", None):
            mean, std, self.side = timm["mean"], timm["std"], timm["input_size"][-1]
        else:
            size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
            mean, std, self.side = (
                processor.image_mean,
                processor.image_std,
                size.height or size.shortest_edge,
            )
        self.register_buffer("mean", 2 * torch.tensor(mean).view(3, 1, 1) - 1)
        self.register_buffer("std", 2 * torch.tensor(std).view(3, 1, 1))
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        check_images(x)
        x = interpolate(x, (self.side, self.side), mode="bilinear", antialias=x.shape[-1] > self.side)
        return self.model(pixel_values=(x - self.mean) / self.std)[self.output].flatten(1)


def classifier(model: str) -> Reward:
    """log p(label | x) under an image classifier. Its classes go by their first names, such as `goldfish`."""
    vision = Vision(model, "AutoModelForImageClassification", "logits")
    names = vision.model.config.id2label
    return Likelihood(vision, [names[k].split(",")[0] for k in range(len(names))])


class _Similarity(nn.Module):
    reference: Tensor

    def __init__(self, image: Tensor, vision: Vision) -> None:
        super().__init__()
        self.vision = vision
        self.register_buffer("reference", vision(2 * image[None, :3] - 1))

    def forward(self, x: Tensor) -> Tensor:
        return cosine_similarity(self.vision(x), self.reference).clamp(max=1)


def similarity(image: str, model: str = "facebook/dinov2-small") -> Reward:
    """The cosine between an encoder's features of x and of a reference image."""
    return Reward(_Similarity(read_image(image), Vision(model, "AutoModel", "pooler_output")), bound=1.0)
