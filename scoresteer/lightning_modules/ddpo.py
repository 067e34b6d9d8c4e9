"""Policy gradients for black-box rewards (Black et al., 2024), with a KL at each step (Fan et al., 2023)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Unpack

import torch
from torch import Tensor
from torch.optim import Optimizer

from scoresteer import ranks
from scoresteer.diffusion.conditions import Condition, apply, fields
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.finetuning import Finetuning, FinetuningOptions, Visit
from scoresteer.lightning_modules.objective import Losses
from scoresteer.settings import finetuning as settings
from scoresteer.settings.section import Given
from scoresteer.steering.paths import Paths
from scoresteer.steering.reward import RewardLike

SAME = 1e-4  # conditions this close are one: an encoder's rounding may depend on its batch
MOST_LOG_RATIO = 2.0  # clipping leaves the ratio of a poor step unbounded (Ye et al., 2020)


def advantages(rewards: Tensor, others: Tensor, alike: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B,) rewards less the mean of their condition's other samples, and its (B,) deviation.

    `alike` (B, N) marks the samples of all ranks that share each condition, and `others` (N,) are their
    rewards. The deviation counts `prior` as one more observation, so that it is never 0.
    """
    count = alike.sum(1)
    offsets = (others - rewards[:, None]) * alike
    mean = offsets.sum(1) / count
    squares = ((offsets - mean[:, None]) * alike / prior).square().sum(1)
    return -mean * count / (count - 1).clamp(min=1), prior * ((squares + 1) / count).sqrt()


def log_ratio(paths: Paths, visit: Visit) -> Tensor:
    """Return (V, B) log p_now(x_s | x_t) / p_then(x_s | x_t) of the steps that were taken."""
    moved = visit.clean - paths.at(paths.estimates, visit.steps)
    along = (moved * paths.at(paths.noise, visit.steps)).flatten(2).sum(2)
    return paths.precisions[visit.steps].sqrt() * along - paths.inner(moved, moved, visit.steps) / 2


@dataclass(frozen=True)
class _Episode:
    paths: Paths
    rewards: Tensor
    advantages: Tensor
    deviations: Tensor
    randomness: Randomness


class DDPO(Finetuning):
    """max sum_t min(rho_t A, clip(rho_t) A) - lambda KL_t, in units of the condition's reward deviation.

    rho_t is a step's likelihood now, over its likelihood when it was drawn. One Lightning step draws a batch
    and makes all of its updates, so no samples outlive it.

    Args:
        model: The denoiser to tune.
        reward: Any reward. It needs no gradient.
        ddpo: The keys of the config's section of that name.
        options: Those of `Finetuning`.
    """

    def __init__(
        self,
        model: Denoiser,
        reward: RewardLike,
        ddpo: Given[settings.DDPO] = None,
        **options: Unpack[FinetuningOptions],
    ) -> None:
        super().__init__(model, reward, **options)
        self.ddpo = settings.DDPO.given(ddpo)
        self.turn = 0  # the update within this step
        self.episodes: list[_Episode] = []  # of this step, one for each batch that it accumulates

    def losses(self, model: Denoiser, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        episode = self.episodes.pop(0) if self.turn else self.play(condition, randomness)
        self.episodes.append(episode)
        # Until the first update, the weights are those that gave the episode its exact estimates.
        visit = self.visit(episode.paths, episode.randomness, self.turn, is_exact=self.turn == 0)
        ratio = log_ratio(episode.paths, visit).clamp(max=MOST_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - self.ddpo.clip, 1 + self.ddpo.clip)
        gains = torch.minimum(ratio * episode.advantages, clipped * episode.advantages)
        is_action = visit.steps < len(episode.paths.noise) - 1  # the last step is no action: it adds no noise
        gain = visit.share * (gains * is_action).sum(0)
        figures, _ = self.regularised(episode.rewards, gain, visit, episode.deviations)
        return Losses(figures | {"clipped": (clipped != ratio).float().mean(0)})

    @torch.no_grad()
    def play(self, condition: Condition, randomness: Randomness) -> _Episode:
        """Draw paths in groups that share a condition, and compare their rewards within each condition."""
        size = len(randomness.keys)
        total = size * self.trainer.world_size
        group = self.ddpo.group
        if total < group:
            raise UserError(
                f"The ranks draw {total} samples at a time, fewer than ddpo.group={group}. Lower that, or "
                "raise data.batch_size."
            )
        mine = slice(self.global_rank * size, (self.global_rank + 1) * size)
        leaders = torch.arange(total, device=self.device) // group * group
        of_all_ranks = apply(lambda value: ranks.concatenated(value)[leaders], condition)
        condition = apply(lambda value: value[mine], of_all_ranks)
        alike = torch.ones(size, total, dtype=torch.bool, device=self.device)
        for value in fields(of_all_ranks).values():
            rows = value.reshape(total, -1).float().nan_to_num()
            alike &= torch.cdist(rows[mine], rows, p=torch.inf) < SAME
        paths = self.roll_out(condition, randomness)
        if self.mixed_precision:
            paths = self.with_exact_estimates(paths, randomness)
        rewards = self.rewards(paths.samples, condition)
        gains, deviations = advantages(rewards, ranks.concatenated(rewards), alike, self.deviation)
        return _Episode(paths, rewards, gains, deviations, randomness)

    def with_exact_estimates(self, paths: Paths, randomness: Randomness) -> Paths:
        """Return the paths with float32 estimates at the steps that the updates will visit.

        The likelihood ratio then starts at 1, and moves with the weights alone.
        """
        turns = [self.visited_steps(paths, randomness, turn) for turn in range(self.ddpo.updates)]
        steps = torch.cat(turns)
        if len(steps) > len(paths.states):
            steps = paths.all_steps()
        columns = torch.arange(steps.shape[1], device=steps.device)
        exact = self.exact_estimates(self.model, paths, steps)
        return replace(paths, estimates=paths.estimates.index_put((steps, columns), exact))

    def descend(self, optimizer: Optimizer, closure: Callable[[], object]) -> None:
        def replay() -> object:
            """Run the step's batches again. Each call of the closure takes the next episode."""
            optimizer.zero_grad()
            for _ in range(len(self.episodes) - 1):
                closure()
            return closure()

        for turn in range(self.ddpo.updates):
            self.turn = turn
            super().descend(optimizer, replay if turn else closure)
        self.turn = 0
        self.episodes = []
