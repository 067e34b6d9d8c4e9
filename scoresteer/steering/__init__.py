"""Ways to steer a denoiser, one file each. Classes are denoisers; functions draw samples and estimate Z."""

from scoresteer.steering.autoguidance import Autoguidance
from scoresteer.steering.best_of_n import best_of_n
from scoresteer.steering.cfg import CFG
from scoresteer.steering.classifier import ClassifierGuidance
from scoresteer.steering.doob import Doob, doob
from scoresteer.steering.importance import importance
from scoresteer.steering.internal import InternalGuidance
from scoresteer.steering.likelihood import Likelihood
from scoresteer.steering.population import Result
from scoresteer.steering.recurrence import Recurrent
from scoresteer.steering.rejection import rejection
from scoresteer.steering.reward import Event, Reward
from scoresteer.steering.reward_gradient import RewardGuidance
from scoresteer.steering.rewards import load_reward
from scoresteer.steering.rollouts import doob_monte_carlo
from scoresteer.steering.smc import smc
from scoresteer.steering.universal import UniversalGuidance

__all__ = [
    "CFG",
    "Autoguidance",
    "ClassifierGuidance",
    "Doob",
    "Event",
    "InternalGuidance",
    "Likelihood",
    "Recurrent",
    "Result",
    "Reward",
    "RewardGuidance",
    "UniversalGuidance",
    "best_of_n",
    "doob",
    "doob_monte_carlo",
    "importance",
    "load_reward",
    "rejection",
    "smc",
]
