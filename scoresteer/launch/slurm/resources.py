"""The cores and host memory that a job needs, and how much of that a site will give."""

import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from scoresteer.errors import UserError
from scoresteer.launch.slurm import commands as slurm
from scoresteer.settings.config import Config
from scoresteer.settings.job import Slurm

log = logging.getLogger(__name__)

CORES_PER_GPU = 8
GIB = 2**30
FLOAT = 4  # bytes
# Allowances, which err high: a job that exceeds its memory is killed.
GPU_PROCESS = 6 * GIB  # torch, CUDA's libraries, NCCL and the compiler's processes
CPU_PROCESS = 2 * GIB
WORKER = GIB  # a loader process, with the batches that it has made ahead
EXTRACTOR = 2 * GIB  # the feature extractor, and the covariances of its features
FEATURE_ROW = 3 * 2048 * FLOAT  # an image's features and logits, and one copy of them
REAL_ROWS = 20_000  # the other real images leave only their sums
ACTIVATIONS = 32  # bytes per position of a sample, per square root of the network's weights
ALL_MEMORY = 0  # to sbatch, this means all that a node has


@dataclass(frozen=True)
class Sizes:
    """What only opening the model and the data can tell. The defaults stand in for a dry run."""

    trained: int  # weights
    frozen: int = 0  # weights of the base, the encoders and the reward
    positions: int = 32 * 32  # pixels or latents of one sample


@dataclass(frozen=True)
class Request:
    """What to ask SLURM for. None leaves it to the user's directives or to the site."""

    cores: int | None  # per task
    memory: int | None  # GiB per node

    def options(self) -> dict[str, object]:
        return {"cpus-per-task": self.cores, "mem": None if self.memory is None else f"{self.memory}G"}


def for_training(config: Config, per_node: int, sizes: Sizes) -> Request:
    """Return the needs of a training job with this many ranks on each node."""
    assert config.data is not None
    settings = config.slurm
    has_gpus = config.trainer.accelerator != "cpu" and bool(settings.gpus or gpu_directives(settings))
    workers = config.data.workers
    cores = settings.cpus or _cores_per_rank(has_gpus, workers)
    if workers is None:
        workers = cores - 1 if cores and has_gpus else 0

    ranks = settings.nodes * per_node
    state = FLOAT * sizes.trained * (3 + _emas(config))  # with the weights and the optimiser's two moments
    per_rank = _process(has_gpus, sizes) + workers * WORKER + EXTRACTOR
    per_rank += 2 * state // ranks  # the copy that is being saved; pinned memory is rounded up to twice that
    if not has_gpus:
        batch = config.data.batch_size // ranks
        per_rank += state + FLOAT * sizes.trained  # with the gradients
        per_rank += ACTIVATIONS * batch * sizes.positions * math.isqrt(sizes.trained + sizes.frozen)
    features = _features(config, config.evaluation.n) if config.evaluation.every else 0
    return _unless_given(settings, cores, per_node * per_rank + features)


def for_night(config: Config, gpus: int, sizes: Sizes) -> Request:
    """Return the needs of a nightly job, whose one task starts a rank for each GPU."""
    ranks = max(gpus, 1)
    cores = config.slurm.cpus or _cores_per_rank(gpus > 0, None)
    per_rank = _process(gpus > 0, sizes) + FLOAT * sizes.trained * _emas(config) + EXTRACTOR
    features = _features(config, config.nightly.n or config.evaluation.n)
    return _unless_given(config.slurm, cores and cores * ranks, ranks * per_rank + features)


def gpu_directives(settings: Slurm) -> list[str]:
    """Return those of the user's own directives that ask for GPUs."""
    return [line for line in settings.directives if re.match(r"--gres[= ].*gpu|--gpus|-G", line)]


def _cores_per_rank(has_gpu: bool, workers: int | None) -> int | None:
    if workers is None:
        return CORES_PER_GPU if has_gpu else None
    return workers + (2 if has_gpu else 1)  # beside a GPU, threads pin batches and write checkpoints


def _emas(config: Config) -> int:
    return 1 + len(config.ema.others)


def _process(has_gpu: bool, sizes: Sizes) -> int:
    """Return the bytes of a rank that builds the models on the host, and reads weights into them."""
    return (GPU_PROCESS if has_gpu else CPU_PROCESS) + 2 * FLOAT * (sizes.trained + sizes.frozen)


def _features(config: Config, n: int) -> int:
    """Return the bytes of the features that rank 0 gathers: some real images', and each scale's samples'."""
    return FEATURE_ROW * (REAL_ROWS + n * len(config.evaluation.scales))


def _unless_given(settings: Slurm, cores: int | None, memory: int) -> Request:
    """Return the request, less what the user asks for in another way. sbatch refuses two ways at once."""
    directives = settings.directives
    gives_cores = any(re.match(r"--cpus-per-(task|gpu)|-c", line) for line in directives)
    gives_memory = any(re.match(r"--mem(-per-cpu|-per-gpu)?[= ]", line) for line in directives)
    gives_memory |= any(name.startswith("SBATCH_MEM_PER_") for name in os.environ)
    return Request(None if gives_cores else cores, None if gives_memory else math.ceil(memory / GIB))


def fitted(needed: Request, settings: Slurm, script_for: Callable[[Request], str]) -> str:
    """Return the script that asks for as much of `needed` as the site would grant, by `sbatch --test-only`.

    Cores that the user chose stay. With too little memory on a node, or none configured, it asks for all.
    """

    def is_granted(request: Request) -> bool:
        try:
            slurm.run_command("sbatch", "--test-only", stdin=script_for(request))
        except UserError:
            return False
        return True

    least = Request(needed.cores if settings.cpus else None, None)
    if is_granted(needed) or not is_granted(least):  # for any other obstacle, submitting gives the reason
        return script_for(needed)

    request = least
    if needed.cores and not settings.cpus:
        counts = dict.fromkeys(math.ceil(needed.cores * eighths / 8) for eighths in range(8, 0, -1))
        request = next(filter(is_granted, (Request(count, None) for count in counts)), least)
    if needed.memory:
        choices = [replace(request, memory=memory) for memory in (needed.memory, ALL_MEMORY)]
        request = next(filter(is_granted, choices), request)

    if request.cores != needed.cores:
        log.warning(
            "SLURM will not give %d cores per task, so the job asks for %s. Choose with --cpus.",
            needed.cores,
            request.cores or "the site's default",
        )
    if request.memory != needed.memory:
        log.warning(
            "SLURM will not give the %d GB of memory per node that the job may need, so it asks for %s. "
            "Choose with --directive=--mem=SIZE.",
            needed.memory,
            "all of a node's" if request.memory == ALL_MEMORY else "the site's default",
        )
    return script_for(request)
