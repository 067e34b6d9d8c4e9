"""Backpropagation of a reward through the last steps of the sampler (Clark et al., 2024)."""

from typing import Unpack

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.finetuning import Finetuning, FinetuningOptions
from scoresteer.lightning_modules.objective import Losses
from scoresteer.settings import finetuning as settings
from scoresteer.settings.section import Given
from scoresteer.steering.reward import RewardLike


class DRaFT(Finetuning):
    """max r(x_0) - lambda KL, differentiating x_0 through its last K steps.

    Each of them runs again in the backward pass, so memory does not grow with K. The KL is over all steps,
    since they share the weights.

    Args:
        model: The denoiser to tune.
        reward: A differentiable reward.
        draft: The keys of the config's section of that name.
        options: Those of `Finetuning`.
    """

    def __init__(
        self,
        model: Denoiser,
        reward: RewardLike,
        draft: Given[settings.DRaFT] = None,
        **options: Unpack[FinetuningOptions],
    ) -> None:
        super().__init__(model, reward, **options)
        steps = self.finetuning.steps
        self.last = settings.DRaFT.given(draft).last or steps - 1
        if self.last > steps:
            raise UserError(f"draft.last={self.last} is more than finetuning.steps={steps}. Lower it.")

    def losses(self, model: Denoiser, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        paths = self.roll_out(condition, randomness, self.last)
        rewards, gradient = self.ascent(paths)
        gain = (gradient * paths.samples).flatten(1).sum(1)
        return self.regularised(rewards, gain, self.visit(paths, randomness))
