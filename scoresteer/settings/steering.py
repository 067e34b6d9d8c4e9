"""The names of the guidance methods, and the settings of the networks that are trained to guide."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from scoresteer.settings.model import check_weights
from scoresteer.settings.section import Name, Positive, Section

# The registry of guidance methods. Each has the file of its name in steering/, which declares its `METHOD`.
# Only the names are here, so that `--help` can list them without torch.
METHODS = (
    "cfg",
    "apg",
    "autoguidance",
    "classifier",
    "universal",
    "reward-gradient",
    "rejection",
    "importance",
    "best-of-n",
    "smc",
    "doob",
)
DEFAULT_METHOD = METHODS[0]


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
    """Split a reward's name into a prefix, the words that may be paths, and a suffix.

    `inpaint:a.png,b.png` gives ("inpaint:", ["a.png", "b.png"], ""), and `r.py:f` gives ("", ["r.py"], ":f").
    """
    file, _, function = reward.rpartition(":")
    if file.endswith(".py"):
        return "", [file], f":{function}"
    kind, colon, rest = reward.partition(":")
    if not colon:
        return "", [reward], ""
    words = [rest] if Path(rest).is_file() else rest.split(",")
    return f"{kind}:", words, ""


def anchored_reward(reward: str) -> str:
    """Return the reward's name with absolute paths, so that it is found from any folder."""
    before, words, after = reward_parts(reward)
    anchored = []
    for word in words:
        path = Path(word).expanduser()
        anchored.append(str(path.absolute()) if word and path.exists() else word)
    return before + ",".join(anchored) + after
