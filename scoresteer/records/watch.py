"""The checks of a fine-tuning run for reward hacking."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from scoresteer.records.result import Record
from scoresteer.records.run import Run, check_version

FOLDER = "rewards"  # within a run
LEAST_DIVERSITY, MOST_AGREEMENT_LOST, MOST_DRIFT = 0.5, 0.1, 1.0


class Check(Record):
    """The averaged model at one step, on the same conditions and noise each time. Step 0 is the base."""

    format_version: int = 1
    step: int
    n: int
    protocol: dict[str, Any] = Field(default_factory=dict)  # the settings that its figures depend on
    features: str
    against: Literal["real images", "the base's samples"]
    reward: float
    reward_std: float
    kl: float  # nats per sample, between the paths of the training sampler
    diversity: float  # the mean squared distance between the features of two samples of one condition
    distance: float  # Frechet's
    agreement: float | None
    rows: list[str]  # the class of each row of the sheet

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        """By step."""
        paths = sorted(folder.glob(f"step-{'[0-9]' * 8}.json"))
        checks = [cls.model_validate_json(path.read_bytes()) for path in paths]
        check_version(max((check.format_version for check in checks), default=1), folder)
        return checks

    def file(self, folder: Path, suffix: str) -> Path:
        return folder / f"step-{self.step:08d}.{suffix}"

    def gain(self, base: Self) -> float:
        """The rise in reward, in deviations of the base's rewards."""
        return (self.reward - base.reward) / (base.reward_std or 1.0)

    def variety(self, base: Self) -> float:
        """The diversity, as a share of the base's."""
        return self.diversity / (base.diversity or 1.0)

    def symptoms(self, base: Self) -> list[str]:
        """The signs of reward hacking, in words."""
        found = []
        if self.variety(base) < LEAST_DIVERSITY:
            found.append(f"diversity is {self.variety(base):.0%} of the base's")
        if (base.agreement or 0) - (self.agreement or 0) > MOST_AGREEMENT_LOST:
            found.append(f"label agreement fell from {base.agreement:.0%} to {self.agreement:.0%}")
        if self.distance - base.distance > MOST_DRIFT * base.diversity:
            found.append(f"the distance from {self.against} grew by more than that between two samples")
        return found

    def summary(self, base: Self) -> str:
        figures = [
            f"reward {self.reward:.4g} ({self.gain(base):+.2f} deviations)",
            f"KL {self.kl:,.1f}",
            f"diversity {self.variety(base):.0%}",
            f"distance {self.distance:.3g}",
            *([] if self.agreement is None else [f"label agreement {self.agreement:.1%}"]),
        ]
        return ", ".join(figures)


def last_unhacked_step(run: Run) -> int | None:
    """Return the step of the last check without signs of reward hacking, if the newest check has them.

    It is 0 if only the base passed, and None if there is no hacking to avoid.
    """
    checks = Check.all_in(run.path / FOLDER)
    if not checks or not checks[-1].symptoms(checks[0]):
        return None
    return max(check.step for check in checks if not check.symptoms(checks[0]))
