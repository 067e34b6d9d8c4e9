"""Settings of the job around the model: the Trainer, checkpoints, W&B and SLURM."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveFloat, model_validator

from scoresteer.settings.section import Name, Period, PeriodOrOff, Positive, Section

LONGEST = timedelta(days=36_500)
MOST_NODES = 100_000
MOST_PER_NODE = 1024
# Lightning's other names for the precisions.
PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def _seconds(duration: object) -> object:
    if isinstance(duration, dict):
        try:
            return timedelta(**duration).total_seconds()
        except OverflowError:
            return _within_limit(float("inf"))
        except TypeError as error:
            raise ValueError("give numbers for days, hours, minutes or seconds.") from error
    if not isinstance(duration, str) or ":" not in duration:
        return duration
    parts = duration.split(":")
    if len(parts) not in (3, 4) or not all(part.isdigit() for part in parts):
        raise ValueError(f"{duration!r} is not a duration. Give seconds, HH:MM:SS or DD:HH:MM:SS.")
    return sum(int(part) * unit for part, unit in zip(reversed(parts), (1, 60, 3600, 86400), strict=False))


def _within_limit(seconds: float) -> float:
    if seconds > LONGEST.total_seconds():
        raise ValueError("the limit is 100 years. For no budget in time, write null.")
    return seconds


def _minus_one_is(meaning: object) -> BeforeValidator:
    """Lightning writes -1 for `no limit` and for `all`."""
    return BeforeValidator(lambda value: meaning if value in (-1, "-1") else value)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Duration = Annotated[PositiveFloat, AfterValidator(_within_limit), BeforeValidator(_seconds)]
Nodes = Annotated[int, Field(ge=1, le=MOST_NODES)]
PerNode = Annotated[int, Field(ge=1, le=MOST_PER_NODE)]
Gpus = Annotated[int, Field(ge=0, le=MOST_PER_NODE)]
Precision = Annotated[
    Literal["auto", "bf16-mixed", "16-mixed", "32-true"],
    BeforeValidator(lambda value: PRECISIONS.get(str(value), value)),
]
Line = Annotated[Name, Field(pattern=r"^[^\n\r\x00]+$")]
Directive = Annotated[str, Field(pattern=r"^--?[a-zA-Z][^\n\r\x00]*$")]
SlurmTime = Annotated[Name, Field(pattern=r"^([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}$")]

# Arguments of Lightning's Trainer that would undo a guarantee, and what to use instead.
MANAGED = {
    "max_epochs": "trainer.max_steps: the data is an endless stream",
    "min_epochs": "trainer.max_steps",
    "check_val_every_n_epoch": "trainer.val_check_interval",
    "limit_train_batches": "trainer.max_steps",
    "overfit_batches": "a smaller data set",
    "fast_dev_run": "trainer.max_steps=1",
    "callbacks": "a Trainer of your own",
    "plugins": "a Trainer of your own",
    "logger": "the wandb section",
    "enable_checkpointing": "the checkpoint section",
    "default_root_dir": "--out",
    "gradient_clip_algorithm": "optimizer.clip, which clips the norm",
}


class Trainer(Section):
    """Other keys go to Lightning's Trainer as they are."""

    model_config = ConfigDict(extra="allow")

    max_steps: Annotated[Period | None, _minus_one_is(None)] = None
    """Budget in optimiser steps; `null` or -1 for none."""
    max_time: Duration | None = None
    """Budget in seconds or as [DD:]HH:MM:SS, summed over restarts. Of two budgets, the nearer counts."""
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    """`auto` takes CUDA where there is any."""
    devices: Annotated[PerNode | Literal["auto"], _minus_one_is("auto")] = "auto"
    """Ranks per node. `auto` follows srun or torchrun, and otherwise takes every GPU, or one CPU process."""
    num_nodes: Nodes | Literal["auto"] = "auto"
    """Nodes. `auto` follows srun or torchrun."""
    precision: Precision = "auto"
    """`auto` is bf16-mixed where the hardware has bfloat16, and otherwise 32-true. Lightning's short
    names, 32, 16 and bf16, work too."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """`auto` is DDP. `fsdp` shards the weights, optimiser and EMAs within a node, or over more if need be."""
    accumulate_grad_batches: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["auto"] = "auto"
    """Parts into which each rank's share of data.batch_size is split, to save memory. `auto` takes as few as
    fit the GPU. It is 1 on a CPU, and for guides and reward fine-tuning."""
    log_every_n_steps: Period = 50
    """Steps between logged figures, which are means over those steps."""
    val_check_interval: Period = 1000
    """Optimiser steps between validations, if the data has a validation split."""
    enable_progress_bar: bool = True
    """Show progress: a bar in a terminal, and a line now and then in a log."""

    @property
    def least_accumulation(self) -> int:
        """`accumulate_grad_batches`, or what `auto` starts from."""
        return 1 if self.accumulate_grad_batches == "auto" else self.accumulate_grad_batches

    @model_validator(mode="after")
    def _unmanaged(self) -> Self:
        if managed := sorted(MANAGED.keys() & (self.model_extra or {})):
            raise ValueError(f"{managed[0]!r} cannot be set here. Use {MANAGED[managed[0]]}.")
        return self


class Checkpoint(Section):
    every: PeriodOrOff = 2000
    """Steps between checkpoints. One is also saved before each grid, at a stop signal and at the end."""
    keep: Period = 3
    """How many of the newest to keep. The best-scoring one is kept too."""
    milestones: PeriodOrOff = 0
    """Save and keep for good every checkpoint at a multiple of this many steps; 0 for none."""


class Wandb(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` is online if you are logged in, and otherwise offline."""
    project: Name = "scoresteer"
    """The W&B project."""
    entity: Name | None = None
    """The team or user; by default your own."""
    name: Name | None = None
    """The run's name; by default its folder's."""
    tags: Annotated[list[Name], BeforeValidator(_listed)] = Field(default_factory=list)
    """The run's tags."""


class Slurm(Section):
    nodes: Nodes = 1
    """Nodes to ask for."""
    gpus: Gpus | None = None
    """GPUs per node, with one rank on each. By default none are asked for."""
    cpus: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """Cores per rank. By default 8 with GPUs, to feed them, and otherwise the site's default."""
    partition: Line | None = None
    """The partition."""
    account: Line | None = None
    """The account."""
    time: SlurmTime = "04:00:00"
    """Time limit of each allocation, as sbatch takes it. The job requeues itself until training is done."""
    warning: Annotated[int, Field(ge=1, le=65535)] = 120
    """Seconds before the limit at which the job saves and requeues. Allow for one step and one checkpoint."""
    retries: Annotated[int, Field(ge=1, le=1000)] = 3
    """Requeues after a crash, a hang or a lost node before the job gives up. A new checkpoint resets them."""
    setup: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    """Shell lines to run first, such as `module load cuda`. They stay in files that only you can read."""
    directives: Annotated[list[Directive], BeforeValidator(_listed)] = Field(default_factory=list)
    """More sbatch options, such as `--qos=long`."""


class Nightly(Section):
    n: Annotated[int, Field(ge=2, le=10_000_000)] | None = None
    """Samples per scale. By default evaluation.n."""
    gpus: Gpus | None = None
    """GPUs of the nightly job, on one node. By default one if training asks for any."""
    time: SlurmTime = "04:00:00"
    """Its time limit. A grid that is cut short resumes the next night."""
    sigmas: Positive = 3.0
    """A regression is a distance this many standard errors above the best earlier one."""
    mail: bool = True
    """Have SLURM mail you when a night finds a regression or fails."""


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Return a plain config without `slurm.setup`, where people export their tokens."""
    slurm = {key: value for key, value in config.get("slurm", {}).items() if key != "setup"}
    return config | {"slurm": slurm}
