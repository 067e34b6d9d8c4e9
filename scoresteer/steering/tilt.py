"""What the methods that weigh and choose samples share in `sample` and `evaluate`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering.guide import Steered
from scoresteer.steering.method import Sampler
from scoresteer.steering.options import SharedOptions
from scoresteer.steering.population import Result
from scoresteer.steering.reward import Reward, as_event

CONVENTION = "p(x) exp(scale r(x)): the scale is 1 / temperature, and 0 is the base"
SCALES = (0.5, 1, 2, 4)
HOTTEST = 1e30  # the temperature at scale 0: rewards vanish, and events still hold

Count = Annotated[int, Field(ge=1, le=1_000_000)]


class TiltOptions(SharedOptions):
    event: bool = False
    """Read the reward as a constraint c, and sample the event c(x) <= 0."""

    def reward(self, guide: nn.Module, model: Denoiser) -> Reward:
        reward = super().reward(guide, model)
        return as_event(reward) if self.event else reward


def weighing(model: Denoiser, draw: Callable[..., Result], settings: Sampling) -> Sampler:
    """Return a sampler that calls `draw(scale, n=, condition=, seed=, steps=, batch_size=)`.

    It keeps the figures of each call, without the samples.
    """
    results: list[Result] = []

    def generate(scale: float, index: Tensor, condition: Condition) -> Tensor:
        result = draw(
            scale,
            n=index,
            condition=condition,
            seed=settings.seed,
            steps=settings.steps,
            batch_size=settings.batch_size,
        )
        results.append(replace(result, samples=torch.empty(len(index), 0)))
        return result.samples

    return Sampler(model, generate, results)


def tilting(
    function: Callable[..., Result],
    model: Denoiser,
    guide: nn.Module,
    options: TiltOptions,
    settings: Sampling,
) -> Sampler:
    """Return a sampler that calls `function(base, reward, 1 / scale, ...)` with the method's own options."""
    base = options.base(model)
    reward = options.reward(guide, model)
    own_options = options.model_dump(exclude=set(TiltOptions.model_fields))

    def draw(scale: float, **request: object) -> Result:
        temperature = 1 / scale if scale else HOTTEST
        return function(base, reward, temperature, **own_options, **request)

    return weighing(Steered(base, reward), draw, settings)


def tilting_finished(
    function: Callable[..., Result],
    model: Denoiser,
    guide: nn.Module,
    options: TiltOptions,
    settings: Sampling,
) -> Sampler:
    """Return `tilting` for a function that weighs finished samples, and so takes the settings' sampler."""
    return tilting(partial(function, sampler=settings.sampler), model, guide, options, settings)
