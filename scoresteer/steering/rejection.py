"""Rejection sampling (von Neumann, 1951) of finished samples."""

import math
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.conditions import take
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import Request, sample
from scoresteer.errors import UserError
from scoresteer.steering import tilt
from scoresteer.steering.guide import Steered
from scoresteer.steering.method import Method
from scoresteer.steering.population import Result, check_counts, repeat, request, rewards
from scoresteer.steering.reward import RewardLike, as_reward


@torch.no_grad()
def rejection(
    denoiser: Denoiser,
    reward: RewardLike,
    temperature: float = 1.0,
    n: int | Tensor = 4096,
    seed: int = 0,
    *,
    bound: float | None = None,
    budget: int = 1000,
    condition: Request = None,
    steps: int = 32,
    sampler: str = "multistep",
    batch_size: int | None = None,
) -> Result:
    """Draw exactly from the tilt, by accepting x with probability exp((r(x) - bound) / temperature).

    `bound` is the most that r can be; events and built-in rewards know their own. Sample i is the first
    accepted of its own sequence of proposals. `budget` is the most proposals per sample, on average.
    The other arguments are those of `importance`.
    """
    check_counts(temperature=temperature, budget=budget, batch_size=batch_size)
    guide = as_reward(reward)
    bound = guide.bound if bound is None else bound
    if bound is None or not math.isfinite(bound):
        raise UserError(f"Rejection needs the most that {guide.name} can return: set bound, or use smc.")
    model = Steered(denoiser, guide)
    index, rows = request(model, n, condition)
    samples = torch.empty(len(index), *model.shape, device=index.device)
    pending = torch.arange(len(index), device=index.device)
    first = 0  # the number of each pending sample's next proposal
    tried = 0
    log_chances = []
    while len(pending):
        finished = len(index) - len(pending)
        _check_budget(finished, tried, len(index), budget)
        # Fill a batch with the pending samples' next proposals, but no more than each is likely to need.
        likely = tried // (finished + 1)
        fitting = (batch_size or fitting_batch(model)) // len(pending)
        each = max(1, min(fitting, likely // 2))
        streams = Randomness.of(seed, index[pending]).split(each, first)
        y = repeat(take(rows, pending), each)
        x = sample(model, streams.keys, y, steps, seed, sampler, batch_size)
        values = rewards(model, x, y, batch_size)
        if values.max() > bound + 1e-6 * abs(bound):
            raise UserError(
                f"{guide.name} returned {values.max():.6g}, above bound={bound:g}, so the samples would be "
                "biased. Raise bound, or use smc for a reward that has none."
            )
        log_chance = ((values - bound) / temperature).view(-1, each)
        accepted = streams.fork("accept").uniform().log().view(-1, each) < log_chance
        counted = accepted.cumsum(1) == accepted  # up to the first accepted, whatever the batch size
        done = accepted.any(1)
        samples[pending[done]] = x[(accepted & counted).flatten()]
        log_chances.append(log_chance[counted].logsumexp(0))
        pending = pending[~done]
        first += each
        tried += int(counted.sum())
    log_z = bound / temperature + torch.stack(log_chances).logsumexp(0).item() - math.log(tried)
    return Result(samples, log_z, acceptance=len(index) / tried)


def _check_budget(accepted: int, tried: int, n: int, budget: int) -> None:
    """Stop when the budget is spent, or as soon as the rate so far all but rules out staying within it."""
    if tried >= budget * min(n, accepted + 4 * math.sqrt(accepted) + 10):
        outcome = f"Only {accepted} of" if accepted else "The event never happened: none of"
        raise UserError(
            f"{outcome} {tried} proposals passed, and {n} samples are wanted within budget={budget} "
            "proposals each. Check the event or the bound, raise the budget or the temperature, or use smc."
        )


class Options(tilt.TiltOptions):
    bound: float | None = None
    """The most that the reward can be. Events and built-in rewards know their own."""
    budget: Annotated[int, Field(ge=1, le=10**9)] = 1000
    """The most proposals per sample, on average."""


METHOD = Method(
    name="rejection",
    convention=tilt.CONVENTION,
    build=partial(tilt.tilting_finished, rejection),
    options=Options,
    scales=tilt.SCALES,
    needs_reward=True,
)
