"""Doob's h(t, x) = E[exp(r(X_0) / temperature) | X_t = x], learned by regression (Lu et al., 2023)."""

import math
from collections.abc import Callable
from typing import Unpack

import torch
from torch import Tensor
from torch.nn.functional import softplus

from scoresteer import ranks
from scoresteer.datamodules.unpacking import unpack
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.objective import Losses, ObjectiveOptions
from scoresteer.lightning_modules.predictors import NoisyObjective
from scoresteer.networks.predictor import LogH
from scoresteer.settings.section import Given
from scoresteer.settings.training import Times
from scoresteer.steering.population import check_counts, log_mean_exp
from scoresteer.steering.reward import RewardLike, as_reward

MOST_LOG_WEIGHT = 40.0  # above the offset: the squared gradient still fits in float32


class LearnedH(NoisyObjective[LogH]):
    """min E[softplus(f) + psi softplus(-f)], whose minimiser is f = log E[psi | x_t] for any psi >= 0.

    Here psi = exp(r(x_0) / temperature - offset) and f = log h - offset. The batches are the base's
    data, or its samples.

    Args:
        model: The network for log h, with the base's schedule.
        reward: A function of `decode(x_0)`. It may be a black box, or an `Event`.
        temperature: What the reward is divided by.
        decode: Turns batches of latents into pixels.
        times: The keys of the config's `loss.times`.
        options: Those of `Objective`.
    """

    def __init__(
        self,
        model: LogH,
        reward: RewardLike,
        temperature: float = 1.0,
        decode: Callable[[Tensor], Tensor] | None = None,
        times: Given[Times] = None,
        **options: Unpack[ObjectiveOptions],
    ) -> None:
        super().__init__(model, times, **options)
        check_counts(temperature=temperature)
        guide = as_reward(reward)
        if guide.field != ("label" if model.classes else None):
            takes = f"a {guide.field}" if guide.field else "no label"
            raise UserError(
                f"The reward {guide.name} takes {takes}. h can be learned for a reward of the sample alone, "
                "or of a label if h.labels names the classes."
            )
        self.labels = class_indices(model.classes, guide.classes or model.classes) if model.classes else None
        self.reward = [guide]  # in a list, so that it is neither trained, sharded nor saved
        self.temperature = temperature
        self.decode = decode

    def tolerated_rise(self) -> float:
        """Return the most that the two terms can rightly cost a typical sample, once rare ones raise h."""
        return 2 * MOST_LOG_WEIGHT

    @torch.no_grad()
    def log_weights(self, x: Tensor) -> Tensor:
        """Return (B, outputs) values of r / temperature. The reward runs in float32."""
        reward = self.reward[0].to(x.device)
        x = self.decode(x).float() if self.decode else x
        with torch.autocast(x.device.type, enabled=False):  # exp would multiply its rounding
            if self.labels is None:
                values = reward.unverified(x)[:, None]
            else:
                self.labels = self.labels.to(x.device)
                values = reward.table(x, self.labels)
        return values.float() / self.temperature

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        if self.global_step == 0 and batch_idx == 0:
            parts = ranks.gather(self.log_weights(unpack(batch).x).cpu())
            self.reward[0].verify()
            self.model.offset.copy_(ranks.first(lambda: _first_guess(torch.cat(parts))))

    def losses(self, model: LogH, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        log_h, fraction = self.on_noisy(model, x, randomness)
        psi = (self.log_weights(x) - model.offset).clamp(max=MOST_LOG_WEIGHT).exp()
        # The second term is the limit of pure noise, which few training times come near. There h is Z.
        loss = _logistic(log_h - model.offset, psi) + _logistic(model.bias, psi)
        return Losses({"loss": loss}, fraction)

    def review(self) -> None:
        self.reward[0].verify()  # the host is about to wait anyway
        super().review()

    def require_finite(self) -> None:
        self.reward[0].verify()
        super().require_finite()


def _logistic(f: Tensor, psi: Tensor) -> Tensor:
    return (softplus(f) + psi * softplus(-f)).mean(1)


def _first_guess(log_weights: Tensor) -> Tensor:
    """Return log Z for each output. An event that never happened counts as the rarest one that did."""
    log_z = log_mean_exp(log_weights.T)
    if log_z.isneginf().all():
        raise UserError(
            f"The event never happened in the first {len(log_weights)} samples, so h has nothing to learn "
            "from. Check that c(x) <= 0 can hold, raise data.batch_size, or use smc."
        )
    return log_z.maximum(log_z.nan_to_num(neginf=math.inf).min())
