"""What the methods that weigh and choose samples share: their populations, resampling, and their result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.conditions import Condition, apply, fields, take
from scoresteer.diffusion.denoiser import check_calls
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import Request, resolve
from scoresteer.errors import UserError
from scoresteer.steering.guide import Steered
from scoresteer.steering.reward import as_reward


@dataclass(frozen=True)
class Result:
    """Equally weighted samples, (n, *denoiser.shape), and what their method learned on the way."""

    samples: Tensor
    log_z: float
    """log E[exp(r / temperature)] under the base: the Donsker-Varadhan value over the temperature."""
    ess: float | None = None
    """Effective sample size of a population's final weights."""
    lowest_ess: float | None = None
    """SMC: the least effective sample size at any step."""
    ancestors: float | None = None
    """SMC: how many of a population's first particles have descendants among its last."""
    acceptance: float | None = None
    """Rejection: the share of proposals accepted."""


def pooled(results: Sequence[Result]) -> dict[str, float]:
    """Return the figures of several results of one method, as if it had drawn all their samples at once."""
    share = torch.tensor([len(result.samples) for result in results]).double()
    share /= share.sum()
    names = [name for name, value in vars(results[0]).items() if isinstance(value, float)]
    values = {name: torch.tensor([getattr(result, name) for result in results]).double() for name in names}
    means = {name: share @ value for name, value in values.items()}
    if "acceptance" in values:  # then Z is a mean over proposals, not over samples
        means["acceptance"] = 1 / (share / values["acceptance"]).sum()
        share = share * means["acceptance"] / values["acceptance"]
    means["log_z"] = (share.log() + values["log_z"]).logsumexp(0)
    return {name: mean.item() for name, mean in means.items()}


@dataclass(frozen=True)
class Population:
    """G independent groups of `size` particles, side by side in one batch. Each gives `draws` samples."""

    randomness: Randomness  # (G,)
    size: int
    draws: int
    condition: Condition  # G * size rows

    @property
    def group_condition(self) -> Condition:
        """The condition with one row for each group."""
        return take(self.condition, slice(None, None, self.size))

    def choose(self, x: Tensor, log_weights: Tensor, name: str) -> Tensor:
        """Return (G * draws, ...) equally weighted samples, in random order, given (G, size) weights."""
        empty = int(log_weights.isneginf().all(1).sum())
        if empty:
            where = f" in {empty} of {len(log_weights)} populations" if len(log_weights) > 1 else ""
            raise UserError(
                f"The event never happened{where}: {name} forbids all {self.size} particles. "
                "Check that c(x) <= 0 can hold, or use more particles."
            )
        chosen = systematic(log_weights, self.randomness.fork("choice").uniform(), self.draws)
        order = self.randomness.fork("order").uniform((self.draws,)).argsort(1)
        return x[flat(chosen.gather(1, order), self.size)]


def check_counts(**counts: object) -> None:
    """Refuse any of these arguments that is a number, unless it is finite and above 0."""
    for name, count in counts.items():
        if isinstance(count, int | float) and not 0 < count < math.inf:
            raise UserError(f"{name}={count}: it should be a finite number above 0.")


def request(model: Steered, n: int | Tensor, condition: Request) -> tuple[Tensor, Condition]:
    """Return the indices of the samples and their checked condition, on the model's device."""
    check_counts(n=n)
    index = (n if isinstance(n, Tensor) else torch.arange(n)).to(model.device)
    rows = resolve(model, condition, len(index))
    return index, apply(lambda value: value.to(model.device), rows)


def repeat(condition: Condition, count: int) -> Condition:
    """Return the condition with each row repeated `count` times, side by side."""
    return apply(lambda value: value.repeat_interleave(count, 0), condition)


def populations(
    model: Steered,
    n: int | Tensor,
    particles: int | None,
    condition: Request,
    seed: int,
    batch_size: int | None,
) -> Iterator[Population]:
    """Yield one group that gives all n samples or, given `particles`, batches of one group per sample."""
    check_counts(particles=particles, batch_size=batch_size)
    index, rows = request(model, n, condition)
    if particles is None:
        mixed = any((v.nan_to_num() != v[:1].nan_to_num()).any() for v in fields(rows).values())
        if mixed or isinstance(n, Tensor):
            raise UserError(
                "Samples with their own indices or conditions need their own populations: set particles."
            )
        yield Population(Randomness.of(seed, index[:1]), size=len(index), draws=len(index), condition=rows)
        return
    groups_per_batch = max(1, (batch_size or fitting_batch(model)) // particles)
    for part in slices(len(index), groups_per_batch):
        yield Population(
            Randomness.of(seed, index[part]),
            size=particles,
            draws=1,
            condition=repeat(take(rows, part), particles),
        )


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def in_chunks(
    function: Callable[[Tensor, Condition], Sequence[Tensor]], x: Tensor, condition: Condition, size: int
) -> list[Tensor]:
    """Return the outputs of `function(x, condition)`, which is called on at most `size` rows at once."""
    parts = [function(x[rows], take(condition, rows)) for rows in slices(len(x), size)]
    if len(parts) == 1:
        return list(parts[0])
    return [torch.cat(part) for part in zip(*parts, strict=True)]


def rewards(model: Steered, x: Tensor, condition: Condition, batch_size: int | None) -> Tensor:
    """Return the (B,) rewards r(decode(x)) in float64, having checked them and the steps that led to x."""
    values = unverified_rewards(model, x, condition, batch_size or fitting_batch(model))
    check_calls(model)
    return values


def unverified_rewards(model: Steered, x: Tensor, condition: Condition, batch_size: int) -> Tensor:
    """Return the `rewards` without waiting for the device, for use inside a sampler's loop."""
    reward = as_reward(model.guide)
    [values] = in_chunks(lambda x, y: [reward.unverified(model.decode(x), y)], x, condition, batch_size)
    return values.double()


def systematic(log_weights: Tensor, offset: Tensor, draws: int) -> Tensor:
    """Return (G, draws) indices at evenly spaced quantiles of each row's weights (Kitagawa, 1996)."""
    cumulative = log_weights.softmax(1).cumsum(1)
    quantiles = (offset.double()[:, None] + torch.arange(draws, device=offset.device)) / draws
    return torch.searchsorted(cumulative, quantiles * cumulative[:, -1:]).clamp(max=log_weights.shape[1] - 1)


def flat(index: Tensor, size: int) -> Tensor:
    """Return the (G * m,) rows of the batch for (G, m) positions within groups of `size`."""
    return (index + size * torch.arange(len(index), device=index.device)[:, None]).flatten()


def effective_size(log_weights: Tensor) -> Tensor:
    """Return the effective sample size (sum w)^2 / sum w^2 of each row."""
    return 1 / log_weights.softmax(-1).square().sum(-1)


def log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(-1) - math.log(values.shape[-1])
