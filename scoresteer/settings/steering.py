"""Settings of the steering methods, and of the networks that are trained to guide."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from scoresteer.settings.model import check_weights
from scoresteer.settings.section import Name, NonNegative, Positive, Section
from scoresteer.settings.training import Fraction


class Method(NamedTuple):
    needs: tuple[str, ...]  # one of these
    options: tuple[str, ...]
    scales: tuple[float, ...]  # the default grid; its second is the default strength
    sampler: str | None = None  # the only one that it works with


_GRADIENT = ("ramp", "normalize", "repeats", "interval")
METHODS = {
    "autoguidance": Method(("guide",), ("interval",), (1, 1.5, 2, 3)),
    "classifier": Method(("guide",), _GRADIENT, (1, 2, 4, 8)),
    "universal": Method(("guide", "reward"), (*_GRADIENT, "backward_steps", "backward_rate"), (0.5, 1, 2, 4)),
    "reward-gradient": Method(("reward",), _GRADIENT, (0.5, 1, 2, 4)),
    "rejection": Method(("reward",), ("event", "bound", "budget"), (0.5, 1, 2, 4)),
    "importance": Method(("reward",), ("event", "particles"), (0.5, 1, 2, 4)),
    "best-of-n": Method(("reward",), ("event",), (4, 16, 64)),
    "smc": Method(
        ("reward",), ("event", "particles", "proposal", "tempering", "threshold"), (0.5, 1, 2, 4), "sde"
    ),
    "doob": Method(
        ("guide", "reward"), ("event", "starts", "rollouts", "rollout_steps"), (0.5, 1, 2, 4), "sde"
    ),
}


class Steering(Section):
    method: Literal[
        "autoguidance",
        "classifier",
        "universal",
        "reward-gradient",
        "rejection",
        "importance",
        "best-of-n",
        "smc",
        "doob",
    ]
    """How to steer, in place of the model's own guidance. The scale is then this method's strength."""
    reward: str | None = None
    """file.py:function, a predictor's run, jpeg, classifier:MODEL, similarity:IMAGE or inpaint:IMAGE,MASK."""
    guide: str | None = None
    """The run, checkpoint or export of a classifier, a predictor, a learned h, or a weaker model."""
    label: str | None = None
    """One class of the reward for every sample, in place of a label of each sample's own."""
    cfg: NonNegative | None = None
    """Steer the model under CFG at this scale. By default, a guide that takes the label keeps it."""
    event: bool = False
    """Read the reward as a constraint c, and sample the event c(x) <= 0."""
    ramp: Literal["constant", "rising", "falling"] = "constant"
    """The gradient's strength over time: 1, 1 - u or u, at noise fraction u."""
    normalize: bool = False
    """Keep only the gradient's direction, so that a scale near 0.2 suits a reward of any size."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Self-recurrence: how many times each step is taken. Above 1, the sampler is DDIM."""
    backward_steps: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Backward guidance: steps of gradient descent on the clean estimate."""
    backward_rate: Positive = 0.1
    """The size of those steps."""
    particles: Annotated[int, Field(ge=1, le=1_000_000)] = 16
    """Size of the population from which each sample is chosen."""
    proposal: Literal["base", "guided"] = "base"
    """`guided` moves particles along the reward's gradient; `base` needs none."""
    tempering: NonNegative = 2.0
    """On the way, the reward counts by (1 - u) to this power."""
    threshold: Fraction = 0.5
    """Resample when the effective sample size falls below this share of the particles."""
    bound: float | None = None
    """The most that the reward can be. Events and built-in rewards know their own."""
    budget: Annotated[int, Field(ge=1, le=10**9)] = 1000
    """The most proposals per sample, on average."""
    starts: Annotated[int, Field(ge=1, le=1_000_000)] = 8
    """Candidates for each sample's starting noise, chosen among in proportion to h."""
    rollouts: Annotated[int, Field(ge=1, le=1_000_000)] = 64
    """Candidates at each step when a reward is given, each with one rollout that estimates its h."""
    rollout_steps: Annotated[int, Field(ge=1, le=10_000)] = 6
    """The most steps of a rollout."""

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        needs, options = METHODS[self.method][:2]
        if sum(getattr(self, key) is not None for key in needs) != 1:
            raise ValueError(f"--method {self.method} needs {' or '.join(f'--{key}' for key in needs)}.")
        takes = [key for key in (*options, "cfg", "label") if key != "interval"]
        if self.guide and self.method != "universal":  # these are about a reward
            takes = [key for key in takes if key not in ("label", "event", "rollouts", "rollout_steps")]
        for key in sorted(self.model_fields_set - {"method", *needs, *takes}):
            raise ValueError(
                f"{key} has no effect on this --method {self.method}. Its options: {', '.join(takes)}."
            )
        return self

    def pick(self, *keys: str) -> dict[str, Any]:
        return self.model_dump(include=set(keys))


class Predictor(Section):
    width: Annotated[int, Field(gt=0, le=2048, multiple_of=8)] = 32
    """Channels after the first layer, in multiples of 8. They double at each halving, up to 8 times."""
    blocks: Annotated[int, Field(ge=1, le=64)] = 1
    """Residual blocks at each resolution."""

    @property
    def weights(self) -> int:
        """About how many weights it has, for images of 64 pixels."""
        return sum(10 * self.blocks * (self.width * factor) ** 2 for factor in (1, 2, 4, 8))

    @model_validator(mode="after")
    def _not_absurd(self) -> Self:
        check_weights(self.weights, "width or blocks")
        return self


class H(Section):
    temperature: Positive = 1.0
    """h is the expectation of exp(reward / temperature)."""
    labels: list[Name] | Literal["all"] = Field(default_factory=list)
    """For a reward that takes a label: its classes to learn h for, or `all` for those of the data."""
    event: bool = False
    """Read the reward as a constraint c, and learn the probability of c(x) <= 0."""


def reward_parts(reward: str) -> tuple[str, list[str], str]:
    """What stands before, between commas, and after the words of a reward's name that may be paths."""
    file, _, function = reward.rpartition(":")
    if file.endswith(".py"):
        return "", [file], f":{function}"
    kind, colon, rest = reward.partition(":")
    if not colon:
        return "", [reward], ""
    return f"{kind}:", [rest] if Path(rest).is_file() else rest.split(","), ""


def anchored_reward(reward: str) -> str:
    """The same reward, named so that it is found from any folder."""
    before, words, after = reward_parts(reward)
    paths = ((word, Path(word).expanduser()) for word in words)
    return before + ",".join(str(p.absolute()) if word and p.exists() else word for word, p in paths) + after
