"""Classifier guidance (Dhariwal and Nichol, 2021)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.steering.doob import Doob
from scoresteer.steering.guide import Guide, check_classes, check_partner
from scoresteer.steering.likelihood import log_probability

Classifier = Callable[[Tensor, Tensor], Tensor]  # (x_t, t) -> (B, K) logits


class ClassifierGuidance(Doob):
    """s + scale grad log c(y | x_t, t): Doob's transform for h = p(y | x_t), raised to the power `scale`.

    With the exact classifier it equals CFG at the same scale. The classifier may state its `schedule`,
    `shape` and `classes`, which must then be the model's. The options are those of `GradientGuidance`.
    """

    def __init__(self, base: Denoiser, classifier: Classifier, scale: float = 1.0, **options: Any) -> None:
        owner = getattr(classifier, "__self__", classifier)  # of a method such as a mixture's `log_joint`
        check_partner(base, owner, "The classifier")
        classes = getattr(owner, "classes", base.classes)
        check_classes(base, classes, "The classifier")
        super().__init__(base, _LogProbability(classifier, classes), scale, **options)


class _LogProbability(Guide):
    def __init__(self, classifier: Classifier, classes: list[str]) -> None:
        super().__init__(self._of_label, classes)
        self.classifier, self.name = classifier, "The classifier"

    def _of_label(self, x: Tensor, t: Tensor, label: Tensor) -> Tensor:
        logits = self.classifier(x, t)
        if self.classes and logits.shape != (len(x), len(self.classes)):
            raise UserError(
                f"The classifier has another class set than the model: it gives logits of shape "
                f"{tuple(logits.shape)} for {len(self.classes)} classes. Train it on the model's own data."
            )
        return log_probability(logits, label)
