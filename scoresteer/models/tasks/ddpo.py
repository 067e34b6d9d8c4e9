"""Fine-tune a base toward any reward, by policy gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from scoresteer.models.tasks.finetuning import FinetuningTask
from scoresteer.models.tasks.task import Unread

if TYPE_CHECKING:
    from torch import nn

    from scoresteer.diffusion.denoiser import Denoiser
    from scoresteer.lightning_modules.objective import Objective
    from scoresteer.steering.reward import Reward


class DDPOTask(FinetuningTask):
    reads = (*FinetuningTask.reads, "ddpo")

    def unread_by_choice(self) -> Iterator[Unread]:
        yield from super().unread_by_choice()
        if self.config.ddpo.updates == 1:
            yield Unread(("ddpo.clip",), "ddpo.updates", "with ddpo.updates=1 no likelihood has moved")

    def objective(self, model: nn.Module, reward: Reward | None) -> Objective:
        from scoresteer.lightning_modules.ddpo import DDPO

        assert reward is not None
        config = self.config
        return DDPO(
            cast("Denoiser", model),
            reward,
            config.ddpo,
            finetuning=config.finetuning,
            **self.objective_options,
        )
