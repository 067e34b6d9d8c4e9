"""Policy gradients for black-box rewards (Black et al., 2024), with a KL at each step (Fan et al., 2023)."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, apply, fields
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.finetuning import Finetuning, Visit
from scoresteer.lightning_modules.objective import Losses
from scoresteer.settings import finetuning as settings
from scoresteer.settings.section import Given
from scoresteer.steering.paths import Paths
from scoresteer.steering.reward import RewardLike

SAME = 1e-4  # conditions this close are one: an encoder's rounding may depend on its batch
MOST_LOG_RATIO = 2.0  # clipping leaves the ratio of a poor step unbounded (Ye et al., 2020)


def advantages(rewards: Tensor, others: Tensor, alike: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """(B,) rewards less the mean of their condition's other samples, and that condition's deviation.

    `alike` (B, N) marks the samples of all ranks that share each condition, and `others` (N,) are their
    rewards. The deviation counts `prior` as one more observation, so that it is never 0.
    """
    count, offsets = alike.sum(1), (others - rewards[:, None]) * alike
    mean = offsets.sum(1) / count
    squares = ((offsets - mean[:, None]) * alike / prior).square().sum(1)
    return -mean * count / (count - 1).clamp(min=1), prior * ((squares + 1) / count).sqrt()


def log_ratio(paths: Paths, visit: Visit) -> Tensor:
    """(V, B) log p_now(x_s | x_t) / p_then(x_s | x_t) of the steps that were taken."""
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
    and makes all of its updates, so no samples outlive it. `ddpo` takes the keys of the config's section.
    """

    def __init__(
        self, model: Denoiser, reward: RewardLike, ddpo: Given[settings.DDPO] = None, **options: Any
    ) -> None:
        super().__init__(model, reward, **options)
        self.ddpo, self.turn = settings.DDPO.given(ddpo), 0
        self.episodes: list[_Episode] = []  # of this step, one for each batch that it accumulates

    def losses(self, model: Any, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        episode = self.episodes.pop(0) if self.turn else self.play(condition, randomness)
        self.episodes.append(episode)
        visit = self.visit(episode.paths, episode.randomness, self.turn)
        ratio = log_ratio(episode.paths, visit).clamp(max=MOST_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - self.ddpo.clip, 1 + self.ddpo.clip)
        gains = torch.minimum(ratio * episode.advantages, clipped * episode.advantages)
        random = visit.steps < len(episode.paths.noise) - 1  # the last step is no action: it adds no noise
        gain = visit.share * (gains * random).sum(0)
        figures, _ = self.regularised(episode.rewards, gain, visit, episode.deviations)
        return figures | {"clipped": (clipped != ratio).float().mean(0)}, None

    @torch.no_grad()
    def play(self, condition: Condition, randomness: Randomness) -> _Episode:
        size, group = len(randomness.keys), self.ddpo.group
        if (total := size * self.trainer.world_size) < group:
            raise UserError(
                f"The ranks draw {total} samples at a time, fewer than ddpo.group={group}. Lower that, or "
                "raise data.batch_size."
            )
        mine = slice(self.global_rank * size, (self.global_rank + 1) * size)
        leaders = torch.arange(total, device=self.device) // group * group
        asked = apply(lambda value: self.everyone(value)[leaders], condition)
        condition = apply(lambda value: value[mine], asked)
        alike = torch.ones(size, total, dtype=torch.bool, device=self.device)
        for value in fields(asked).values():
            rows = value.reshape(total, -1).float().nan_to_num()
            alike &= torch.cdist(rows[mine], rows, p=torch.inf) < SAME
        paths = self.roll_out(condition, randomness)
        if self.mixed_precision:
            paths = self.with_exact_estimates(paths, randomness)
        rewards = self.rewards(paths.samples, condition)
        return _Episode(
            paths, rewards, *advantages(rewards, self.everyone(rewards), alike, self.deviation), randomness
        )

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

    def descend(self, optimizer: Any, closure: Any) -> None:
        def replay() -> Any:
            optimizer.zero_grad()
            return [closure() for _ in range(len(self.episodes))][-1]

        for turn in range(self.ddpo.updates):
            self.turn = turn
            super().descend(optimizer, replay if turn else closure)
        self.turn, self.episodes = 0, []
