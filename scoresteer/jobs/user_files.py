"""Keeping a new run off the user's own files."""

import os
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.records import checkpoint_index, contents, reward_checks
from scoresteer.records.run import Run
from scoresteer.settings.config import Config


def check_folder_is_free(run: Run, config: Config) -> None:
    """Refuse to start a run in a folder where it would replace a file that we did not write."""
    if taken := _taken(run, config):
        raise UserError(
            f"{run.path} is no run, but holds {taken[0].relative_to(run.path)}, which a run would overwrite. "
            "Move that, or choose another --out."
        )


def _taken(run: Run, config: Config) -> list[Path]:
    """Return the files that a run may replace or delete. Others, such as logs, can share its folders."""
    rewards = run.path / reward_checks.FOLDER
    folders = [run.checkpoint(0).parent, run.evaluations, run.nightly, rewards]
    paths = [run.identity, run.config, run.metrics, run.stale_metrics]
    paths += [run.path / role.kept for role in trusted.ROLES]
    paths += [folder for folder in folders if not folder.is_dir()]
    paths += [*run.checkpoints().values(), *rewards.glob("step-*")]
    if not contents.is_ours(run.report):  # `evaluate --out` may have been here
        paths.append(run.report)
    if not contents.is_ours(run.frozen):  # not submitted
        paths += [run.nightly_script, run.nightly_history]
        if not contents.is_ours(run.status):
            paths.append(run.status)
    paths += [run.path / reward_checks.CODE_COPY, run.path / reward_checks.PREDICTOR_COPY]
    if not _is_base(run.base_copy, config):
        paths.append(run.base_copy)
    return [path for path in paths if os.path.lexists(path)]


def _is_base(path: Path, config: Config) -> bool:
    """Return whether the file is the job's base, or the copy of it that a job makes before its run begins."""
    if config.base is None or not path.exists():
        return False
    sources = [Path(config.base), *Run(config.base).checkpoints().values()]
    return any(checkpoint_index.are_same(source, path) for source in sources)
