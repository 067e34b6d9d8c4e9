"""One step of sequential Monte Carlo, as a solver that acts on a whole population."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.conditions import Condition, per_sample
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.solvers import SDE, Denoise, transition
from scoresteer.steering.gradient import differentiate
from scoresteer.steering.guide import Steered
from scoresteer.steering.population import (
    Population,
    effective_size,
    flat,
    in_chunks,
    log_mean_exp,
    rewards,
    systematic,
)
from scoresteer.steering.reward import Event, as_reward

SORTED_FROM = 64  # fewer particles have no close neighbours to pair with
# The most that a guided proposal shifts, in deviations per coordinate. More would wreck the weights.
MAX_SHIFT = 0.25


class Particles(SDE):
    """Reweights, resamples and moves a whole population at each step.

    A weight gains the ratio of successive potentials, so that over a path they cancel but for the last,
    which is the exact exp(r(x_0) / temperature). The potentials between affect only the variance.
    """

    def __init__(
        self,
        model: Steered,
        population: Population,
        temperature: float,
        guided: bool,
        tempering: float,
        threshold: float,
        batch_size: int | None,
    ) -> None:
        super().__init__(model.schedule)
        self.model = model
        self.population = population
        self.reward = as_reward(model.guide)
        self.temperature = temperature
        self.guided = guided
        self.tempering = tempering
        self.threshold = threshold
        self.batch_size = batch_size or fitting_batch(model)
        self.size = population.size
        groups = len(population.randomness.keys)
        self.log_weights = torch.zeros(groups, self.size, dtype=torch.float64, device=model.device)
        self.potential = torch.zeros_like(self.log_weights)
        self.value = torch.full_like(self.log_weights, math.nan)  # at the last step
        self.spread = torch.zeros_like(self.log_weights[:, :1])  # the widest that an event's c has been
        self.positions = torch.arange(self.size, device=model.device).expand(groups, -1)
        self.ancestors = self.positions
        self.lowest_ess = torch.full_like(self.log_weights[:, 0], self.size)

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        condition = self.population.condition
        if s == 0:
            [clean] = in_chunks(lambda x, y: [self.model(x, t, y)], x, condition, self.batch_size)
            return clean
        value, clean, *gradient = in_chunks(lambda x, y: self.look(x, t, y), x, condition, self.batch_size)
        potential, slope = self.anticipate(value.double().view(-1, self.size), t, s)
        self.reweight(potential)

        group_randomness = Randomness(randomness.keys[:: self.size])
        rows = self.resample(self.line_up(clean, group_randomness), group_randomness)
        mean, deviation = transition(self.schedule, x, self.extrapolate(clean, t, s), t, s)
        self.previous = self.fraction(t), clean[rows]  # the next step extrapolates from each one's ancestor

        noise = self.antithetic(randomness)
        if self.guided:
            ascent = (per_sample(slope.flatten().to(x), x) * gradient[0])[rows]
            noise = self.shifted(noise, deviation * self.gain(s) / self.gain(t) * ascent)
        return mean[rows] + deviation * noise

    def look(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, ...]:
        """Return the reward or constraint of the clean estimate, that estimate and, if guided, grad in x."""

        def objective(x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
            clean = self.model(x, t, condition)
            return self.reward.measure(self.model.decode(clean), condition), clean

        if self.guided:
            return differentiate(objective, x, t, condition, self.model)
        return objective(x, t, condition)

    def anticipate(self, value: Tensor, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        """Return (G, size) potentials, which stand in for log h, and their derivatives in the value.

        They are finite, since a particle that is forbidden now may yet recover.
        """
        level = self.schedule.level(t).item()
        previous = self.value
        self.value = value
        if not isinstance(self.reward, Event):
            worst = value.nan_to_num(neginf=math.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
            slope = (1 + level) ** -self.tempering / self.temperature
            return slope * value.maximum(worst), torch.full_like(value, slope)

        # How far c may yet move: its spread times the noise level, or a random walk of its latest steps.
        self.spread = self.spread.maximum(value.std(1, correction=0, keepdim=True))
        u = self.fraction(t)
        step_variance = (value - previous).square().mean(1, keepdim=True)
        walk = (step_variance * u / (u - self.fraction(s))).sqrt().nan_to_num()
        width = torch.where(self.spread > 0, (self.spread * level).maximum(walk), math.inf)
        return logsigmoid(-value / width), -torch.sigmoid(value / width) / width

    def reweight(self, potential: Tensor) -> None:
        """Multiply the weights by the ratio of these potentials to the last ones."""
        self.log_weights += potential - self.potential
        self.potential = potential
        self.ess = effective_size(self.log_weights)
        self.lowest_ess = self.lowest_ess.minimum(self.ess)

    def line_up(self, clean: Tensor, randomness: Randomness) -> Tensor:
        """Return a (G, size) order in which neighbours are alike.

        It cuts the particles into strips of similar potential, and sorts each along a random direction.
        Systematic resampling and antithetic noise then cancel much of their error (Gerber and Chopin, 2015).
        """
        if self.size < SORTED_FROM:
            return self.positions
        direction = randomness.fork("direction").normal((clean[0].numel(), 1)).to(clean)
        along = (clean.reshape(*self.potential.shape, -1) @ direction)[..., 0]
        spread, mean = torch.std_mean(self.potential, 1, keepdim=True)
        strips = ((self.potential - mean) * (math.sqrt(self.size) / 16 / (spread + 1e-30))).floor()
        return (strips + along / (4 * along.abs().amax(1, keepdim=True) + 1e-30)).argsort(1)

    def resample(self, order: Tensor, randomness: Randomness) -> Tensor:
        """Return the (G * size,) rows that survive, in this order.

        The particles of a resampled group share its mean weight, so that the mean stays the estimate of Z.
        """
        self.log_weights = self.log_weights.gather(1, order)
        low = self.ess[:, None] < self.threshold * self.size
        if low.is_cuda or low.any():  # on a GPU, asking would cost more than resampling
            chosen = systematic(self.log_weights, randomness.fork("resample").uniform(), self.size)
            order = torch.where(low, order.gather(1, chosen), order)
            self.log_weights = torch.where(low, log_mean_exp(self.log_weights)[:, None], self.log_weights)
        self.potential = self.potential.gather(1, order)
        self.ancestors = self.ancestors.gather(1, order)
        self.value = self.value.gather(1, order)
        return flat(order, self.size)

    def antithetic(self, randomness: Randomness) -> Tensor:
        """Return N(0, I) noise that is opposite for neighbours, so that its effects cancel to first order."""
        leaders = Randomness(randomness.keys.view(-1, self.size)[:, ::2].flatten())
        half = leaders.normal(self.model.shape).unflatten(0, (len(self.log_weights), -1))
        return torch.stack([half, -half], 2).flatten(1, 2)[:, : self.size].flatten(0, 1)

    def shifted(self, noise: Tensor, shift: Tensor) -> Tensor:
        """Return z + shift, and multiply the weights by N(z + shift; 0, I) / N(z + shift; shift, I)."""
        size = shift.flatten(1).square().mean(1).sqrt()
        shift = shift * per_sample((MAX_SHIFT / size).clamp(max=1), shift)
        self.log_weights -= (shift * (noise + shift / 2)).flatten(1).sum(1).view(-1, self.size)
        return noise + shift

    def gain(self, t: Tensor) -> float:
        """Return dD/dx for white data. Its ratio carries a gradient from one time to the next."""
        alpha, sigma = map(float, self.schedule(t))
        return alpha / (alpha**2 + sigma**2)

    def finish(self, x: Tensor) -> Tensor:
        """Weigh the finished particles by the exact reward, and return the samples chosen from them."""
        value = rewards(self.model, x, self.population.condition, self.batch_size)
        self.reweight(value.view(-1, self.size) / self.temperature)
        return self.population.choose(x, self.log_weights, self.reward.name)

    def figures(self) -> Tensor:
        """Return (4, G): log Z, the final and the lowest effective size, and the surviving ancestors."""
        ancestors = torch.zeros_like(self.log_weights).scatter_(1, self.ancestors, 1).sum(1)
        return torch.stack([log_mean_exp(self.log_weights), self.ess, self.lowest_ess, ancestors])
