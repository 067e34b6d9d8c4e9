"""The user's own lines of a job script: `slurm.setup` and `slurm.directives`.

Setup lines often hold tokens, so a run keeps them in a file that only its owner can read. Both kinds run, so
those found in a run's folder, which may be someone else's, enter a job only if this user has trusted them.
"""

import json
import logging
import os
import shlex
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.files import atomic
from scoresteer.launch.keys import read_file
from scoresteer.records import contents
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.job import Slurm

log = logging.getLogger(__name__)


def write_private(path: Path, text: str) -> None:
    with atomic(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text.encode())


def keep_setup(run: Run, lines: list[str]) -> None:
    """Store these as the run's setup lines."""
    run.refuse_foreign(run.setup)
    if lines or run.setup.exists():
        listed = json.dumps(lines, indent=2, ensure_ascii=False)
        write_private(run.setup, f"{contents.SETUP_HEADER}setup: {listed}\n")


def stored_setup(run: Run) -> tuple[list[str], Path]:
    """Return the run's setup lines, trusted or not, and the file that holds them."""
    path = run.setup
    try:
        if contents.is_ours(path):
            return Slurm.given(read_file(path)).setup, path
    except PermissionError:
        log.warning("Only its owner can read %s, so this job goes without those setup lines.", path)
        return [], path
    # Formats 1 and 2 stored them with the rest of the config.
    stored = run.describe()["config"] if run.exists() else {}
    lines = stored.get("slurm", {}).get("setup")
    if lines:
        return Slurm(setup=lines).setup, run.identity
    if contents.is_ours(run.frozen):
        return _frozen_slurm(run).setup, run.frozen
    return [], path


def keep_from_training(run: Run, config: Config) -> None:
    """Keep the setup lines of a run that `train` starts or resumes, for its nightly jobs."""
    if config.is_own("slurm.setup"):
        trusted.trust_lines(config.slurm.setup)
        keep_setup(run, config.slurm.setup)
    elif not run.setup.exists():  # training is about to write run.json again, without them
        keep_setup(run, config.slurm.setup or stored_setup(run)[0])
    if config.is_own("slurm.directives"):
        trusted.trust_lines(config.slurm.directives)


def trusted_setup(run: Run) -> list[str]:
    """Return the run's setup lines, if this user has trusted them."""
    lines, path = stored_setup(run)
    _check_trusted(run, "slurm.setup", lines, path)
    return lines


def trusted_slurm(run: Run) -> Slurm:
    """Return the run's `slurm` section with its setup lines, if this user has trusted all that would run."""
    settings, path = _stored_slurm(run)
    _check_trusted(run, "slurm.directives", settings.directives, path)
    return settings.model_copy(update={"setup": trusted_setup(run)})


def trust(run: Run) -> list[Path]:
    """Trust the lines that the run holds now. Return the files that hold them."""
    setup, setup_path = stored_setup(run)
    settings, config_path = _stored_slurm(run)
    trusted.trust_lines(setup)
    trusted.trust_lines(settings.directives)
    return sorted(
        {path for lines, path in [(setup, setup_path), (settings.directives, config_path)] if lines}
    )


def _frozen_slurm(run: Run) -> Slurm:
    return Config.given({"slurm": read_file(run.frozen).get("slurm") or {}}).slurm


def _stored_slurm(run: Run) -> tuple[Slurm, Path]:
    if run.frozen.exists() and not run.exists():
        return _frozen_slurm(run), run.frozen
    return Slurm.given(run.describe()["config"].get("slurm")), run.identity


def _check_trusted(run: Run, key: str, lines: list[str], path: Path) -> None:
    if not trusted.are_trusted(lines):
        raise UserError(
            f"The job would run the {key} lines of {path}, which you have not trusted. Read them, and if "
            f"they are safe run `scoresteer trust {shlex.quote(str(run.path))}`."
        )
