"""The options that all methods with a guide or a reward share."""

from torch import nn

from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.errors import UserError
from scoresteer.networks.predictor import Predictor
from scoresteer.settings.section import Name, NonNegative, Section
from scoresteer.steering.cfg import CFG
from scoresteer.steering.likelihood import Likelihood
from scoresteer.steering.reward import Aimed, Reward, as_reward


class SharedOptions(Section):
    label: Name | None = None
    """One class of the reward for every sample, in place of a label of each sample's own."""
    cfg: NonNegative | None = None
    """Steer the model under CFG at this scale. By default, a guide that takes the label keeps it."""

    def base(self, model: Denoiser) -> Denoiser:
        """Return the denoiser to steer."""
        if self.cfg is None:
            return model
        if not model.conditions:
            raise UserError("The option cfg needs a conditional model.")
        return CFG(model, self.cfg)

    def reward(self, guide: nn.Module, model: Denoiser) -> Reward:
        """Return the reward to steer by, from a reward or from a predictor of clean samples."""
        reward = Likelihood(guide) if isinstance(guide, Predictor) else as_reward(guide)
        if self.label is None:
            return reward
        if reward.field != "label":
            raise UserError(f"The reward {reward.name} takes no label, so leave out the option label.")
        label = class_indices([self.label], reward.classes or model.classes)
        return as_reward(Aimed(reward, int(label)))
