"""Doob's h(t, x) = E[exp(r(X_0) / temperature) | X_t = x], learned by regression (Lu et al., 2023)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from scoresteer import ranks
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.objective import Losses
from scoresteer.lightning_modules.predictors import NoisyObjective
from scoresteer.networks.predictor import LogH
from scoresteer.steering.population import check_counts, log_mean_exp
from scoresteer.steering.reward import RewardLike, as_reward

MOST_LOG_WEIGHT = 40.0  # above the offset: the squared gradient still fits in float32


class LearnedH(NoisyObjective):
    """min E[softplus(f) + psi softplus(-f)], whose minimiser is f = log E[psi | x_t] for any psi >= 0.

    Here psi = exp(r(x_0) / temperature - offset) and f = log h - offset. The batches are the base's
    data, or its samples. The reward may be a black box or an `Event`; it sees `decode(x_0)`.
    """

    model: LogH

    def __init__(
        self,
        model: LogH,
        reward: RewardLike,
        temperature: float = 1.0,
        decode: Callable[[Tensor], Tensor] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        check_counts(temperature=temperature)
        guide = as_reward(reward)
        if guide.field != ("label" if model.classes else None):
            raise UserError(
                f"The reward {guide.name} takes {f'a {guide.field}' if guide.field else 'no label'}. h can "
                "be learned for a reward of the sample alone, or of a label if h.labels names the classes."
            )
        self.labels = class_indices(model.classes, guide.classes or model.classes) if model.classes else None
        self.reward = [guide]  # in a list, so that it is neither trained, sharded nor saved
        self.temperature, self.decode = temperature, decode

    def tolerated_rise(self) -> float:
        """Return the most that the two terms can rightly cost a typical sample, once rare ones raise h."""
        return 2 * MOST_LOG_WEIGHT

    @torch.no_grad()
    def log_weights(self, x: Tensor) -> Tensor:
        """Return (B, outputs) values of r / temperature. The reward runs in float32."""
        reward = self.reward[0].to(x.device)
        x = self.decode(x).float() if self.decode else x
        with torch.autocast(x.device.type, enabled=False):  # exp would multiply its rounding
            values = reward(x)[:, None] if self.labels is None else reward.table(x, self.labels.to(x.device))
        return values.float() / self.temperature

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.global_step == 0 and batch_idx == 0:
            parts = ranks.gather(self.log_weights(batch if isinstance(batch, Tensor) else batch[0]).cpu())
            self.model.offset.copy_(ranks.first(lambda: _first_guess(torch.cat(parts))))

    def losses(self, model: LogH, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        log_h, fraction = self.on_noisy(model, x, randomness)
        psi = (self.log_weights(x) - model.offset).clamp(max=MOST_LOG_WEIGHT).exp()
        # The second term is the limit of pure noise, which few training times come near. There h is Z.
        return {"loss": _logistic(log_h - model.offset, psi) + _logistic(model.bias, psi)}, fraction


def _logistic(f: Tensor, psi: Tensor) -> Tensor:
    return (softplus(f) + psi * softplus(-f)).mean(1)


def _first_guess(log_weights: Tensor) -> Tensor:
    """log Z for each output. One that the batch never met is taken for as rare as the rarest that it did."""
    log_z = log_mean_exp(log_weights.T)
    if log_z.isneginf().all():
        raise UserError(
            f"The event never happened in the first {len(log_weights)} samples, so h has nothing to learn "
            "from. Check that c(x) <= 0 can hold, raise data.batch_size, or use smc."
        )
    return log_z.maximum(log_z.nan_to_num(neginf=math.inf).min())
