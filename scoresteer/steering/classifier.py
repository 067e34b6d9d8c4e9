"""Classifier guidance (Dhariwal and Nichol, 2021)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.networks.predictor import LogH, Predictor
from scoresteer.steering.doob import Doob
from scoresteer.steering.gradient import GradientOptions, Ramp, following
from scoresteer.steering.guide import Guide, check_classes, check_partner
from scoresteer.steering.likelihood import log_probability
from scoresteer.steering.method import GuideKind, Method

Classifier = Callable[[Tensor, Tensor], Tensor]  # (x_t, t) -> (B, K) logits


class ClassifierGuidance(Doob):
    """s + scale grad log c(y | x_t, t): Doob's transform for h = p(y | x_t), raised to the power `scale`.

    With the exact classifier it equals CFG at the same scale. The classifier may state its `schedule`,
    `shape` and `classes`, which must then be the model's. The other arguments are those of
    `GradientGuidance`.
    """

    def __init__(
        self,
        base: Denoiser,
        classifier: Classifier,
        scale: float = 1.0,
        *,
        interval: tuple[float, float] | None = None,
        ramp: Ramp = "constant",
        normalize: bool = False,
    ) -> None:
        owner = getattr(classifier, "__self__", classifier)  # of a method such as a mixture's `log_joint`
        check_partner(base, owner, "The classifier")
        classes = getattr(owner, "classes", base.classes)
        check_classes(base, classes, "The classifier")
        log_h = _LogProbability(classifier, classes)
        super().__init__(base, log_h, scale, interval=interval, ramp=ramp, normalize=normalize)


class _LogProbability(Guide):
    def __init__(self, classifier: Classifier, classes: list[str]) -> None:
        super().__init__(self._of_label, classes)
        self.classifier = classifier
        self.name = "The classifier"

    def _of_label(self, x: Tensor, t: Tensor, label: Tensor) -> Tensor:
        logits = self.classifier(x, t)
        if self.classes and logits.shape != (len(x), len(self.classes)):
            raise UserError(
                f"The classifier has another class set than the model: it gives logits of shape "
                f"{tuple(logits.shape)} for {len(self.classes)} classes. Train it on the model's own data."
            )
        return log_probability(logits, label)


def _is_noisy_classifier(guide: nn.Module) -> bool:
    return isinstance(guide, Predictor) and guide.schedule is not None and not isinstance(guide, LogH)


METHOD = Method(
    name="classifier",
    convention="s + scale grad log c(y | x_t): 0 is unconditional, 1 is conditional",
    build=partial(following, ClassifierGuidance),
    options=GradientOptions,
    fixed_options=("label",),
    scales=(1, 2, 4, 8),
    guide=GuideKind("classifier", _is_noisy_classifier),
    sampler=GradientOptions.sampler,
    has_interval=True,
)
