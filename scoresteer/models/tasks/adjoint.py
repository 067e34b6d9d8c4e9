"""Fine-tune a base toward the exact tilt by a differentiable reward, by adjoint matching."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from scoresteer.models.tasks.finetuning import FinetuningTask

if TYPE_CHECKING:
    from torch import nn

    from scoresteer.diffusion.denoiser import Denoiser
    from scoresteer.lightning_modules.objective import Objective
    from scoresteer.steering.reward import Reward


class AdjointTask(FinetuningTask):
    def objective(self, model: nn.Module, reward: Reward | None) -> Objective:
        from scoresteer.lightning_modules.adjoint import AdjointMatching

        assert reward is not None
        config = self.config
        return AdjointMatching(
            cast("Denoiser", model), reward, finetuning=config.finetuning, **self.objective_options
        )
