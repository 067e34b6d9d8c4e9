"""Rewards from pretrained vision models, on the Hugging Face hub or in a folder."""

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from scoresteer.networks.vision import Vision
from scoresteer.steering.likelihood import Likelihood
from scoresteer.steering.reward import Reward
from scoresteer.steering.rewards.pixels import read_image


def classifier(model: str) -> Reward:
    """Return the reward log p(label | x) under an image classifier.

    Its classes go by their first names, such as `goldfish`.
    """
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
    """Return as a reward the cosine between an encoder's features of x and of a reference image."""
    return Reward(_Similarity(read_image(image), Vision(model)), bound=1.0)
