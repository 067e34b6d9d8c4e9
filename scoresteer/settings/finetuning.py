"""Settings of reward fine-tuning."""

from typing import Annotated

from pydantic import Field

from scoresteer.settings.section import Name, NonNegative, PeriodOrOff, Positive, Section

NO_DATA = "none"  # as data.path: the base's classes in turn, or no condition


def without_images(path: str) -> bool:
    """Return whether this data.path gives conditions alone."""
    return path == NO_DATA or path.lower().endswith(".txt")


class Finetuning(Section):
    temperature: NonNegative | None = None
    """The lambda of E r - lambda KL, in the reward's units. It replaces `relative` and `kl_budget`."""
    relative: Positive = 0.05
    """lambda, in standard deviations of the base's rewards under one condition."""
    kl_budget: Positive | None = None
    """Past this KL, in nats per sample, lambda rises as its fourth power. By default 1 for each 80
    numbers of a sample, at least 10, times the square root of `scale`."""
    steps: Annotated[int, Field(ge=2, le=1000)] = 10
    """Steps of the stochastic sampler that draws the training samples."""
    visits: Annotated[int, Field(ge=1, le=1000)] = 2
    """How many of each sample's steps, chosen at random, an update evaluates again."""
    scale: Positive | None = None
    """The CFG scale to train under, which holds samples to their conditions. Where the base allows CFG,
    `train` takes 2, or 5 for Stable Diffusion. Otherwise it is 1."""
    label: Name | None = None
    """One class of the reward for every sample, in place of each sample's own label."""
    full: bool = False
    """Train every weight, in place of a LoRA."""
    watch_every: PeriodOrOff = 50
    """Steps between the checks for reward hacking, besides those at the start and the end."""


class DDPO(Section):
    group: Annotated[int, Field(ge=2, le=65_536)] = 4
    """Consecutive samples that share a condition."""
    updates: Annotated[int, Field(ge=1, le=100)] = 3
    """Updates of the weights from each batch of samples. Together they count as one step."""
    clip: Positive = 0.2
    """A step whose likelihood has moved by this share since it was drawn stops pulling further."""


class DRaFT(Section):
    last: Annotated[int, Field(ge=1, le=1000)] | None = None
    """K: the gradient goes back through this many of the last steps. By default, all but the first."""
