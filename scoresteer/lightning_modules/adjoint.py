"""Adjoint matching (Domingo-Enrich et al., 2025)."""

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.lightning_modules.finetuning import Finetuning
from scoresteer.lightning_modules.objective import Losses
from scoresteer.steering.paths import pull_back


class AdjointMatching(Finetuning):
    """min sum_t w_t |D - D_base - (sigma_t^2 / alpha_t) a_t / lambda|^2, on the model's own paths.

    a_t is the reward's gradient, carried back by the base. As the steps grow, the one fixed point is the
    denoiser of p(x) exp(r(x) / lambda) / Z, under any sampler. The square is expanded and multiplied by
    lambda, which leaves lambda KL less a linear term, and lets lambda be 0. The arguments are those of
    `Finetuning`.
    """

    def losses(self, model: Denoiser, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        paths = self.roll_out(condition, randomness)
        rewards, gradient = self.ascent(paths)
        with self.base(model) as base:
            targets = pull_back(paths, self.guided(base), gradient)
        visit = self.visit(paths, randomness)
        gain = visit.share * paths.inner(visit.change, paths.at(targets, visit.steps), visit.steps).sum(0)
        return self.regularised(rewards, gain, visit)
