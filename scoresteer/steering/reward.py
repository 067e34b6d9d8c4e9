"""Rewards and events, with what they return checked."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.errors import UserError
from scoresteer.networks.predictor import Predictor
from scoresteer.steering.guide import Guide, Values, on_host

RewardLike = Callable[..., Values]


class Reward(Guide):
    """r(x): one number for each of a batch of clean samples, as a tensor, an array or a list.

    Args:
        function: Takes decoded samples (B, ...) and returns (B,) numbers. -inf forbids a sample. A parameter
            named `label`, `vector` or `condition` receives each sample's target.
        classes: The names of its labels, if it takes any.
        bound: The most that r can be, where that is known.
    """

    def __init__(self, function: RewardLike, classes: Sequence[str] = (), bound: float | None = None) -> None:
        super().__init__(function, classes)
        self.bound = bound
        self.unread: tuple[Tensor, Tensor] | None = None  # the highest value so far, and the latest input

    @property
    def title(self) -> str:
        return f"The reward {self.name}"

    def forward(self, x: Tensor, condition: Condition = None) -> Tensor:
        value = self.unverified(x, condition)
        self.verify()
        return value

    def unverified(self, x: Tensor, condition: Condition = None) -> Tensor:
        """Return the (B,) rewards without waiting for the device. Call `verify` after the last step."""
        return self.measure(x, condition)

    def measure(self, x: Tensor, condition: Condition = None, finite: bool = False) -> Tensor:
        """Return the function's (B,) values, without waiting for the device. `finite` refuses -inf too.

        Values on the host are checked at once. On a device, a bad one counts as -inf until `verify`.
        """
        value = torch.as_tensor(self.call(condition, x))
        if value.shape not in ((len(x),), (len(x), 1)):
            raise UserError(
                f"The reward {self.name} returned shape {tuple(value.shape)} for {len(x)} samples. "
                "Return one number per sample."
            )
        value = self.numbers(value.reshape(-1)).to(x.dtype)
        highest = (value.abs() if finite else value).detach().max()
        if self.unread:
            highest = highest.maximum(self.unread[0])
        self.unread = highest, x.detach()
        if on_host(value):
            self.verify()
            return value.to(x.device, non_blocking=True)
        return torch.where(value < math.inf, value, -math.inf)

    def verify(self) -> None:
        """Refuse what `measure` has seen since the last time, if it held NaN or infinity."""
        if self.unread is None:
            return
        highest, x = self.unread
        self.unread = None
        if highest < math.inf:
            return
        cause = "Its input is finite" if x.isfinite().all() else "Its input diverged: steer less strongly"
        raise UserError(
            f"The reward {self.name} returned {'NaN' if highest.isnan() else 'infinity'}. It must be "
            f"defined on blurred estimates outside the data's range too. {cause}."
        )

    def numbers(self, value: Tensor) -> Tensor:
        """Return what the function gave as the numbers that `measure` reports."""
        return value

    def table(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return (B, K) rewards of every sample for each of K labels. They are `unverified`."""
        return torch.stack([self.unverified(x, label.expand(len(x))) for label in labels], 1)


class Event(Reward):
    """The event c(x) <= 0, as the reward that is 0 inside it and -inf outside. Its Z is its probability.

    Args:
        constraint: c, as the function of a `Reward`. It may return booleans, true inside. A distance is
            better, because it tells SMC which particles are close.
        classes: The names of its labels, if it takes any.
    """

    def __init__(self, constraint: RewardLike, classes: Sequence[str] = ()) -> None:
        super().__init__(constraint, classes, bound=0.0)

    def unverified(self, x: Tensor, condition: Condition = None) -> Tensor:
        return (self.measure(x, condition) <= 0).to(x.dtype).log()

    def numbers(self, value: Tensor) -> Tensor:
        return 0.5 - value.float() if value.dtype == torch.bool else value


def as_reward(reward: RewardLike) -> Reward:
    """Return a function or module as a Reward. It may state its own `classes` and `bound` as attributes."""
    if isinstance(reward, Reward):
        return reward
    if not callable(reward):
        raise UserError(f"A reward is a function of a batch, not {reward!r}. `load_reward` reads names.")
    if isinstance(reward, Predictor):
        raise UserError("A network is not yet a reward. Wrap a predictor of clean samples in `Likelihood`.")
    return Reward(reward, getattr(reward, "classes", ()), getattr(reward, "bound", None))


def as_event(reward: Reward) -> Event:
    """Return the event that the reward's function is at most 0."""
    if isinstance(reward, Event):
        return reward
    event = Event(reward.function, reward.classes)
    event.name = reward.name
    event.source = reward  # its networks then move between devices with the event
    return event


class Aimed(nn.Module):
    """A reward that takes a label, with one label for every sample."""

    def __init__(self, reward: Reward, label: int) -> None:
        super().__init__()
        self.reward = reward
        self.label = label
        self.bound = reward.bound
        self.__name__ = reward.name

    def forward(self, x: Tensor) -> Values:
        label = torch.full((len(x),), self.label, device=x.device)
        if isinstance(self.reward, Event):
            return self.reward(x, label)
        return self.reward.call(label, x)
