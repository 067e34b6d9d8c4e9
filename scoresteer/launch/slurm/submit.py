"""Training as a SLURM job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.files import write_text
from scoresteer.jobs.resume import check_unchanged
from scoresteer.launch import sweeps
from scoresteer.launch.keys import ConfigSource, Keys, Overrides, override_pairs, read_keys
from scoresteer.launch.preflight import checked
from scoresteer.launch.slurm import commands as slurm
from scoresteer.launch.slurm import doctor_job, resources, setup_lines
from scoresteer.launch.slurm.rehearsal import rehearse, streams_from_hub
from scoresteer.launch.slurm.resources import Request, Sizes
from scoresteer.records.contents import RESTARTS_HEADER
from scoresteer.records.run import Run
from scoresteer.settings.config import Config

SIGNAL_SLACK = 60  # SLURM may send its warning this many seconds early


@dataclass(frozen=True)
class Submission:
    job: str | None  # SLURM's id, or None after a dry run
    runs: list[Path]  # one folder, or one for each member of a sweep
    script: str = field(repr=False)  # it holds the setup lines
    report: Path | None = None  # the log of a job that runs `doctor`


def submit(
    config: ConfigSource,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    doctor: bool = False,
) -> Submission:
    """Train under SLURM, through preemptions and time limits.

    Args:
        config: The name of a preset, a YAML file, or a dict of keys.
        out: The run's folder, or that of a sweep.
        overrides: Values by dotted key, as for `ss.train`. The resources are the keys of `slurm`, such as
            `slurm.gpus`. A list of values makes a job array, with one run for each.
        dry_run: Return the script, and do nothing else.
        doctor: In place of training, queue `ss.doctor` with the same resources and setup lines. It changes
            no run, and reports in the current folder.
    """
    folder = Path(out).expanduser().absolute()
    keys = read_keys(config, overrides)
    if not isinstance(config, Mapping):
        keys = _with_setup(keys, os.fspath(config))
    runs = sweeps.expand(keys, folder, typed=[key for key, _ in override_pairs(overrides)])
    _check_slurm_settings(runs)
    if doctor:
        return _submit_doctor(folder, runs, dry_run)
    if dry_run:
        return Submission(None, list(runs), _training_script(folder, runs, _estimated_needs(runs)))
    return _queue(folder, runs)


def _submit_doctor(out: Path, runs: dict[Path, Config], dry_run: bool) -> Submission:
    config = next(iter(runs.values()))
    needs = _estimated_needs(runs)

    def script_for(request: Request) -> str:
        return doctor_job.script(out, config, _allocation(config, request))

    if dry_run:
        return Submission(None, [], script_for(needs))
    script = resources.fitted(needs, config.slurm, script_for)
    job, report = doctor_job.queue(config, script)
    return Submission(job, [], script, report)


def _with_setup(keys: Keys, source: str) -> Keys:
    """Return the keys, with the run's setup lines if `source` is a run's config, which leaves them out."""
    path = Path(source).expanduser().absolute()
    if "slurm.setup" in keys or not path.is_file():
        return keys
    for run in (Run(path.parent), Run(path.parent.parent)):
        if path == run.frozen or (path == run.config and run.exists()):
            return keys.overridden({"slurm.setup": setup_lines.trusted_setup(run)})
    return keys


def _ranks_per_node(config: Config) -> int:
    return config.trainer.devices if config.trainer.devices != "auto" else config.slurm.gpus or 1


def _seconds(limit: str) -> int:
    """Return the seconds of a time limit in one of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _check_slurm_settings(runs: dict[Path, Config]) -> None:
    """Refuse `slurm` settings under which the job could not train."""
    config = next(iter(runs.values()))
    settings = config.slurm
    per_node = _ranks_per_node(config)
    if config.trainer.num_nodes not in ("auto", settings.nodes):
        raise UserError(
            f"trainer.num_nodes={config.trainer.num_nodes}, but --nodes is {settings.nodes}. Make them agree."
        )
    if settings.gpus and settings.gpus != per_node:
        raise UserError(f"trainer.devices={per_node}, but --gpus is {settings.gpus}. Make them agree.")
    for_gpus = resources.gpu_directives(settings)
    if for_gpus and not settings.gpus and config.trainer.devices == "auto":
        raise UserError(
            f"With {for_gpus[0]}, set trainer.devices to the GPUs per node; or use --gpus instead."
        )
    if 0 < _seconds(settings.time) <= settings.warning + SIGNAL_SLACK:
        raise UserError(
            f"slurm.time={settings.time} leaves no time to train before the warning, which comes up to "
            f"{settings.warning + SIGNAL_SLACK} s before the end. Raise it, or lower slurm.warning."
        )
    goes_offline = any(re.search(r"HF_HUB_OFFLINE=\W?(1|on|yes|true)", line, re.I) for line in settings.setup)
    if goes_offline and any(map(streams_from_hub, runs.values())):
        raise UserError(
            "slurm.setup sets HF_HUB_OFFLINE, so the job could not read its hf:// shards. Leave that out, or "
            "download the shards and give their folder."
        )
    for member in runs.values():
        member.check_batch(settings.nodes * per_node)


def _needs(runs: dict[Path, Config], sizes: list[Sizes]) -> Request:
    """Return the largest of the runs' needs, since the members of an array share one request."""
    needs = [
        resources.for_training(config, _ranks_per_node(config), size)
        for config, size in zip(runs.values(), sizes, strict=True)
    ]
    cores = max((need.cores for need in needs if need.cores), default=None)
    return Request(cores, max((need.memory for need in needs if need.memory), default=None))


def _estimated_needs(runs: dict[Path, Config]) -> Request:
    """Return the needs by the configs alone, without opening a model or the data."""
    return _needs(runs, [Sizes(config.model.size.weights) for config in runs.values()])


def _allocation(config: Config, request: Request) -> dict[str, object]:
    """Return sbatch's options for the job's nodes, and what it takes of each."""
    return {
        "nodes": config.slurm.nodes,
        "ntasks-per-node": _ranks_per_node(config),
        "gpus-per-node": config.slurm.gpus,
        **request.options(),
    }


def _training_script(out: Path, runs: dict[Path, Config], request: Request) -> str:
    config = next(iter(runs.values()))
    settings = config.slurm
    options = {
        "job-name": slurm.plain_name(out.name),
        "array": f"0-{len(runs) - 1}" if len(runs) > 1 else None,
        **_allocation(config, request),
        "time": settings.time,
        "signal": f"USR1@{settings.warning}",
        "requeue": True,
        "open-mode": "append",
    }
    offline = not any(map(streams_from_hub, runs.values()))
    return slurm.script("train.sh.jinja", settings, options, runs=list(runs), offline=offline)


def _queue(out: Path, runs: dict[Path, Config]) -> Submission:
    """Check every run, fetch what it needs, freeze its config, and queue the job."""
    slurm.run_command("sbatch", "--version")
    script_path = Run(out).script
    log_name = "%A_%a.log" if len(runs) > 1 else "%j.log"
    command = slurm.sbatch_command(script_path, log_name, "--hold")  # until the status files are written
    Run.refuse_foreign(
        script_path, *(Run(path).setup for path in runs), *(Run(path).restarts for path in runs)
    )
    _check_idle([Run(path) for path in runs])
    runs = {path: checked(config, Run(path)) for path, config in runs.items()}
    for path, config in runs.items():
        check_unchanged(Run(path), config)
    sizes = []
    for path, config in runs.items():
        rehearsal = rehearse(config, Run(path), with_objective=True)
        check_unchanged(Run(path), config, rehearsal.fingerprint)
        sizes.append(rehearsal.sizes)
        # The job is offline, and by its start the cache's newest revision may be one that is half there.
        runs[path] = config.with_value("pins", config.pins | rehearsal.revisions)
    settings = next(iter(runs.values())).slurm
    script = resources.fitted(_needs(runs, sizes), settings, partial(_training_script, out, runs))
    for path, config in runs.items():
        write_text(Run(path).frozen, config.yaml())
        write_text(Run(path).restarts, RESTARTS_HEADER)
        setup_lines.keep_setup(Run(path), config.slurm.setup)
        trusted.trust_lines(config.slurm.setup)
        trusted.trust_lines(config.slurm.directives)
    setup_lines.write_private(script_path, script)
    job = slurm.sbatch(command)
    try:
        for index, path in enumerate(runs):
            member = f"{job}_{index}" if len(runs) > 1 else job
            Run(path).update_status(state="submitted", job=member, submitted=member, error=None)
    finally:
        _release(job)
    return Submission(job, list(runs), script)


def _release(job: str) -> None:
    """Let a held job start. SLURM checks some limits only now, and would leave the job waiting for ever."""
    try:
        slurm.run_command("scontrol", "release", job)
    except UserError as error:
        slurm.run_command("scancel", job)
        raise UserError(
            f"SLURM cannot start the job, so it has been cancelled. Check --partition, --nodes, --gpus, "
            f"--cpus and --time against `sinfo`. {error}"
        ) from None


def _check_idle(runs: list[Run]) -> None:
    jobs = [run.read_status().get("submitted") for run in runs]
    states = slurm.job_states(jobs)
    for run, job in zip(runs, jobs, strict=True):
        if job in states:
            raise UserError(
                f"{run.path} already has job {job} ({states[job]}). Wait for it, or `scancel {job}` first."
            )
        if run.exists() and run.is_training():
            raise UserError(f"{run.path} is being trained right now. Stop that job, or wait for it to end.")
