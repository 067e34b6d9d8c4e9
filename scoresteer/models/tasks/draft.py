"""Fine-tune a base toward a differentiable reward, by backpropagation through the sampler."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from scoresteer.models.tasks.finetuning import FinetuningTask

if TYPE_CHECKING:
    from torch import nn

    from scoresteer.diffusion.denoiser import Denoiser
    from scoresteer.lightning_modules.objective import Objective
    from scoresteer.steering.reward import Reward


class DRaFTTask(FinetuningTask):
    reads = (*FinetuningTask.reads, "draft")

    def objective(self, model: nn.Module, reward: Reward | None) -> Objective:
        from scoresteer.lightning_modules.draft import DRaFT

        assert reward is not None
        config = self.config
        return DRaFT(
            cast("Denoiser", model),
            reward,
            config.draft,
            finetuning=config.finetuning,
            **self.objective_options,
        )
