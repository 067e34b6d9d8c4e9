"""A predictor's agreement with a target, as a reward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from scoresteer.errors import UserError
from scoresteer.networks.predictor import Predictor
from scoresteer.steering.method import GuideKind
from scoresteer.steering.reward import Reward

Loss = Callable[[Tensor, Tensor], Tensor]  # (predictions, targets) -> (B,)

CLEAN_PREDICTOR = GuideKind(
    "predictor", lambda guide: isinstance(guide, Predictor) and guide.schedule is None
)


def chosen(values: Tensor, label: Tensor) -> Tensor:
    """Return the (B,) entries of values (B, K) at the labels, and 0 where the label is null."""
    return values.gather(1, label.clamp(min=0)[:, None])[:, 0] * (label >= 0)


def log_probability(logits: Tensor, label: Tensor) -> Tensor:
    """Return (B,) log probabilities of the labels under logits (B, K), and 0 where the label is null."""
    return chosen(logits.float().log_softmax(1), label)


class Likelihood(Reward):
    """r(x; y) = -loss(f(x), y), for a predictor f of clean samples.

    With `classes`, which f may state itself, y is the label and the default r is log softmax(f(x))[y].
    Without, y is the condition's vector and the default r is -|f(x) - y|^2 / 2.
    """

    def __init__(
        self, predictor: Callable[[Tensor], Tensor], classes: Sequence[str] = (), loss: Loss | None = None
    ) -> None:
        if getattr(predictor, "schedule", None) is not None:
            raise UserError(
                "This guide reads noisy samples, and the method needs one for clean samples. "
                "Train the `predictor` preset, or use the classifier or doob method."
            )
        classes = classes or getattr(predictor, "classes", ())
        function = self._of_label if classes else self._of_vector
        super().__init__(function, classes, bound=None if loss else 0.0)
        self.predictor = predictor
        self.loss = loss
        self.name = type(predictor).__name__

    def table(self, x: Tensor, labels: Tensor) -> Tensor:
        if self.loss:
            return super().table(x, labels)
        return self.predictor(x).float().log_softmax(1)[:, labels]

    def _of_label(self, x: Tensor, label: Tensor) -> Tensor:
        if self.loss is None:
            return log_probability(self.predictor(x), label)
        return -self.loss(self.predictor(x), label.clamp(min=0)) * (label >= 0)

    def _of_vector(self, x: Tensor, vector: Tensor) -> Tensor:
        prediction = self.predictor(x)
        if self.loss is None and prediction.shape != vector.shape:
            raise UserError(
                f"The predictor gives shape {tuple(prediction.shape)}, and the targets have "
                f"{tuple(vector.shape)}. Give one row of that width, or one per sample."
            )
        target = torch.where(vector.isnan(), prediction.detach(), vector)  # what is absent costs nothing
        if self.loss:
            return -self.loss(prediction, target)
        return -(prediction - target).square().sum(1) / 2
