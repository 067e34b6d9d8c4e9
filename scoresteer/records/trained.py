"""What `ss.train` returns."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from scoresteer.errors import UserError, suggest
from scoresteer.records.ranking import headline, own_results
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.evaluation import Evaluation


@dataclass(frozen=True)
class TrainedRun:
    """A run that has finished. It stands for its path wherever a model is named."""

    path: Path
    step: int
    result: Result | None  # its last guidance grid, if it made any
    history: list[dict[str, float]] = field(repr=False)  # the logged figures; each row has its `step`

    @classmethod
    def read(cls, run: Run, result: Result | None = None) -> Self:
        evaluation = Evaluation.given(run.describe()["config"]["evaluation"])
        result = result or headline(own_results(run), evaluation)
        return cls(run.path, max(run.checkpoints()), result, run.history())

    @property
    def report(self) -> Path:
        return Run(self.path).report

    def curve(self, key: str = "train/loss") -> dict[int, float]:
        """Return one logged figure by step."""
        logged = sorted({name for row in self.history for name in row})
        if key not in logged:
            raise UserError(f"The run has logged no {key!r}. {suggest(key, logged)}")
        return {int(row["step"]): row[key] for row in self.history if key in row}

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        """Show the run's report in a notebook, in a frame that keeps its style to itself."""
        page = html.escape(self.report.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 640px; border: 0"></iframe>'
