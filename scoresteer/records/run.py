"""The run folder."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scoresteer.errors import Damaged, UserError
from scoresteer.files import write_json, write_text
from scoresteer.records.result import Result

FORMAT_VERSION = 3  # of run folders, checkpoints and exports
LOCK_PATIENCE = 5.0  # seconds; the loader processes of a killed job hold its lock until they notice


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade scoresteer."
        )


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.identity = self.path / "run.json"
        self.status = self.path / "status.json"
        self.metrics = self.path / "metrics.jsonl"
        self.report = self.path / "report.html"
        self.evaluations = self.path / "evaluations"
        self.slurm = self.path / "slurm"
        self.frozen = self.slurm / "config.yaml"
        self.nightly = self.path / "nightly"

    def describe(self) -> dict[str, Any]:
        """The contents of run.json."""
        if not self.identity.exists():
            raise UserError(
                f"{self.path} is not a run: it has no run.json. Give the --out folder of `train`."
            )
        try:
            identity = json.loads(self.identity.read_bytes())
        except ValueError as error:
            raise UserError(
                f"{self.identity} is damaged ({error}). Its checkpoints still open by their paths."
            ) from None
        check_version(identity["format_version"], self.identity)
        return identity

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.pt"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        matches = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.path.glob("checkpoints/*"))
        return {step: self.checkpoint(step) for step in sorted(int(match[1]) for match in matches if match)}

    def results(self) -> list[Result]:
        """Every evaluation in the folder, by step and then by age. A damaged one counts as not made."""
        results = []
        for path in self.evaluations.glob("step-*.json"):
            with suppress(Damaged):
                results.append(Result.read(path))
        return sorted(results, key=lambda result: (result.step, result.updated))

    def history(self) -> list[dict[str, float]]:
        """The logged figures. A last line without its newline was cut short, or is being written."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: int) -> None:
        """Forget the figures after `step`, which training is about to produce again."""
        write_text(
            self.metrics, "".join(json.dumps(row) + "\n" for row in self.history() if row["step"] <= step)
        )

    @contextmanager
    def locked(self, job: str) -> Iterator[None]:
        """Be the only process doing `job` on this run. The system frees the lock if its holder dies."""
        import filelock  # it brings asyncio, which would slow every command's start

        lock = filelock.FileLock(self.path / f".{job}.lock")
        try:
            lock.acquire(LOCK_PATIENCE)
        except filelock.Timeout:
            raise UserError(
                f"Another `{job}` job is writing {self.path}. Stop it, or wait for it to end."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_training(self) -> bool:
        import filelock

        try:
            with filelock.FileLock(self.path / ".train.lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def read_status(self) -> dict[str, Any]:
        return json.loads(self.status.read_bytes()) if self.status.exists() else {}

    def update_status(self, **values: Any) -> None:
        write_json(self.status, self.read_status() | values)

    def latest_result(self) -> Result | None:
        complete = [result for result in self.results() if result.complete]
        return complete[-1] if complete else None


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs at these paths, started or only submitted. The folder of a sweep stands for its members."""
    runs = []
    for path in paths:
        found = [
            Run(p)
            for p in (path, *sorted(path.glob("*/")))
            if Run(p).identity.exists() or Run(p).frozen.exists()
        ]
        if not found:
            Run(path).describe()
        runs += found
    return runs
