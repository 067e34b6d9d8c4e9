"""What run.json, status.json and the head of a checkpoint hold. Older formats lack some of the keys."""

from typing import Any, TypedDict


class Home(TypedDict):
    """Where a run's folder was at its latest job. Renaming a folder keeps its inode."""

    path: str
    inode: int


class RunLabel(TypedDict, total=False):
    """The keys of run.json that each checkpoint repeats, so that a lost run.json can be made again."""

    id: str  # also W&B's
    data: str | None  # the data's fingerprint; None if run.json was made again and nothing showed it
    home: Home


class ModelDescription(TypedDict, total=False):
    """What is needed to build the model."""

    format_version: int
    config: dict[str, Any]  # the keys of `Config`
    signature: dict[str, Any]  # the keys of `Signature`


class Identity(RunLabel, ModelDescription, total=False):
    """run.json."""

    versions: dict[str, str]  # of Python and of the packages, at the latest job
    has_saved: bool  # whether the run has had a checkpoint, and so must never start over
    left_out: list[list[int]]  # the first and last of each series of steps whose updates a rollback dropped


class CheckpointHeader(ModelDescription, total=False):
    """What a checkpoint says of its run."""

    run: RunLabel


class Status(TypedDict, total=False):
    """status.json."""

    state: str  # submitted, running, stopped, failed or finished
    step: int
    images_per_second: float | None
    seconds_left: float | None
    job: str | None  # SLURM's id of the latest job
    submitted: str  # SLURM's id of the latest submission
    error: str | None
