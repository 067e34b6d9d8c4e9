"""The run folder."""

import json
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Unpack

from scoresteer.errors import UserError
from scoresteer.files import HeldFolder, unused, write_bytes, write_json
from scoresteer.records import contents, copies, recovery
from scoresteer.records.result import Result
from scoresteer.records.schemas import Identity, Status
from scoresteer.watchdog import patient

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # of run folders, checkpoints and exports
LOCK_PATIENCE = 5.0  # seconds; the loader processes of a killed job hold its lock until they notice


def check_version(version: int, path: Path) -> None:
    """Refuse a file that a later release wrote."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade scoresteer."
        )


class Run:
    """The folder that `train` or `submit` writes. Making this object touches nothing on disk."""

    def __init__(self, path: str | Path) -> None:
        self._named = Path(path).expanduser().absolute()
        self._held: HeldFolder | None = None

    def hold(self) -> None:
        """From now on follow the folder if it is renamed. It does nothing while there is no folder."""
        if self._held is None and self._named.is_dir():
            self._held = HeldFolder(self._named)

    @property
    def path(self) -> Path:
        return self._held.path() if self._held else self._named

    @property
    def lasting_path(self) -> Path:
        """A name of the held folder that no renaming outdates. It works only on this machine, in this job."""
        return self._held.link if self._held else self._named

    def was_renamed(self) -> bool:
        return self.path != self._named

    def was_deleted(self) -> bool:
        return self._held is not None and self._held.is_deleted()

    @property
    def identity(self) -> Path:
        """run.json, which makes the folder a run."""
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def stale_metrics(self) -> Path:
        return self.path / "metrics.stale"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"

    @property
    def frozen(self) -> Path:
        """The config as it was submitted."""
        return self.slurm / "config.yaml"

    @property
    def nightly(self) -> Path:
        return self.path / "nightly"

    @property
    def script(self) -> Path:
        return self.slurm / "job.sh"

    @property
    def restarts(self) -> Path:
        return self.slurm / "restarts.tsv"

    @property
    def setup(self) -> Path:
        """The user's setup lines, which only they may read."""
        return self.slurm / "setup.yaml"

    @property
    def nightly_script(self) -> Path:
        return self.nightly / "job.sh"

    @property
    def nightly_history(self) -> Path:
        return self.nightly / "history.json"

    @property
    def base_copy(self) -> Path:
        """The base's checkpoint, where it cannot be linked to."""
        return self.path / "base.pt"

    def describe(self) -> Identity:
        """Return the contents of run.json, which is made again if it is damaged or missing."""
        identity = self._described()
        if identity is None:
            lack = "its run.json is not one of ours" if self.identity.exists() else "it has no run.json"
            raise UserError(f"{self.path} is not a run: {lack}. Give the --out folder of `train`.")
        return identity

    def exists(self) -> bool:
        """Return whether the folder is a run that has started."""
        return self._described() is not None

    def _described(self) -> Identity | None:
        path = self.identity
        stored = contents.json_object(path)
        version = stored.get("format_version")
        if isinstance(version, int) and "id" in stored:
            check_version(version, path)  # first, as a later format may have other keys
        return stored if contents.is_identity(stored) else self._recover(path)

    def _recover(self, path: Path) -> Identity | None:
        identity = recovery.derived_identity(self.path, FORMAT_VERSION)
        if identity is None:
            return None
        check_version(identity["format_version"], self.path)
        with suppress(OSError):  # someone else's run can be read all the same
            if path.exists():
                write_bytes(unused(path.with_name("run.json.damaged")), path.read_bytes())
            write_json(path, identity)
            log.warning("%s was damaged or missing, and has been made again.", path)
        return identity

    def update_identity(self, **values: Unpack[Identity]) -> Identity:
        """Set these keys of run.json, and return all of it. A new run gets an id, and a copy another one."""
        with self.locked("identity"):  # training and a nightly job may start together
            before = self._described() or {}
            identity: Identity = {**before, **values, "home": copies.home_of(self.path)}
            if not before or copies.is_copy(self.path, before):
                identity["id"] = secrets.token_hex(4)
            if identity != before:
                write_json(self.identity, identity)
        return identity

    @staticmethod
    def refuse_foreign(*paths: Path) -> None:
        """Refuse if one of these files, which a command is about to write, is the user's own.

        Ours are known by their contents, so the check also serves a folder that is no run.
        """
        for path in paths:
            if os.path.lexists(path) and not contents.is_ours(path):
                raise UserError(
                    f"{path} was not written by scoresteer, and would be overwritten. "
                    "Move it, or choose another --out."
                )

    def checkpoint(self, step: int) -> Path:
        return contents.checkpoint_path(self.path, step)

    def lasting_checkpoint(self, step: int) -> Path:
        """Return the checkpoint's path under `lasting_path`."""
        return contents.checkpoint_path(self.lasting_path, step)

    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints by step, oldest first."""
        return contents.checkpoint_paths(self.path)

    def check_checkpoints_are_here(self) -> None:
        """Refuse a run that has saved checkpoints and now shows none, as when their disk is not mounted."""
        if self.checkpoints():
            return
        folder = self.checkpoint(0).parent
        if folder.is_symlink() and not folder.exists():
            raise UserError(
                f"{folder} is a link to {folder.readlink()}, which is not there. Mount or make that folder."
            )
        identity = self._described()
        if identity and recovery.has_saved(self.path, identity):
            raise UserError(
                f"This run has saved checkpoints, but none can be seen in {folder}. Mount or restore that "
                "folder, or to start over choose a new --out."
            )

    def results(self) -> list[Result]:
        """Return the folder's evaluations, by step and then by age. A damaged one counts as not made."""
        return contents.results(self.path)

    def history(self) -> list[dict[str, float]]:
        """Return the logged figures, less any line that is damaged, cut short or still being written."""
        return contents.history(self.path)

    def rewind(self, step: int) -> None:
        """Move the figures after `step`, which training is about to produce again, to metrics.stale."""
        kept = []
        cut = []
        for line in contents.read(self.metrics).splitlines(keepends=True):
            row = contents.metrics_row(line)
            if row and row["step"] <= step:
                kept.append(json.dumps(row).encode() + b"\n")
            else:
                cut.append(line.rstrip(b"\n") + b"\n")
        if cut:
            write_bytes(self.stale_metrics, contents.read(self.stale_metrics) + b"".join(cut))
        write_bytes(self.metrics, b"".join(kept))

    @contextmanager
    def locked(self, job: str) -> Iterator[None]:
        """Be the only process doing `job` on this run. A holder that has died does not keep the lock."""
        import filelock  # it brings asyncio, which would slow every command's start

        from scoresteer.locks import file_lock

        lock = file_lock(self.lasting_path / f".{job}.lock", LOCK_PATIENCE, is_vital=True)
        try:
            with patient():
                lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another `{job}` job is writing {self.path}. Stop it, or wait for it to end."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_training(self) -> bool:
        """Return whether a job holds the lock for training."""
        from scoresteer.locks import is_held

        return is_held(self.path / ".train.lock")

    def read_status(self) -> Status:
        """Return the contents of status.json, or if it is damaged or missing what the other files show."""
        return contents.status(self.path) or self._derived_status()

    def _derived_status(self) -> Status:
        identity = self._described()
        if identity is None:
            return {}
        saved = max(self.checkpoints(), default=0)
        step = max([saved, *(int(row["step"]) for row in self.history())])
        if saved == identity["config"]["trainer"].get("max_steps"):
            return {"state": "finished", "step": step}
        with suppress(OSError):  # someone else's run, whose lock cannot be tried
            if self.is_training():
                return {"state": "running", "step": step}
        return {"state": "stopped", "step": step}

    def update_status(self, **values: Unpack[Status]) -> None:
        """Set these keys of status.json."""
        write_json(self.status, self.read_status() | values)


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Return the runs at these paths, started or only submitted. A sweep's folder stands for its members."""
    runs = []
    for path in paths:
        candidates = [Run(folder) for folder in (path, *sorted(path.glob("*/")))]
        found = [run for run in candidates if run.identity.exists() or run.frozen.exists() or run.exists()]
        if not found:
            Run(path).describe()  # raises, with the reason
        runs += found
    return runs
