"""`ss.doctor`: first each rank's own checks, then those that the ranks make together."""

import os
import secrets
import shutil
import socket
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from scoresteer.errors import UserError, suggest
from scoresteer.launch import processes
from scoresteer.launch.doctor.plan import CHECKS, Request, finding, node_name
from scoresteer.launch.doctor.supervision import Terms, run_checks
from scoresteer.launch.doctor.waiting import within
from scoresteer.launch.slurm.commands import host_names
from scoresteer.records.diagnosis import Diagnosis, Finding, fault, ok
from scoresteer.settings.evaluation import Judging
from scoresteer.settings.job import Trainer

TIMEOUT = 300.0  # a healthy node can take minutes to import torch over a network, or to compile
LONGEST_TIMEOUT = 3600.0
REMOVAL_SECONDS = 10.0
ABSENT = (
    "Its own error, if it has one, is in the log. See that it runs the same Python and reaches MASTER_ADDR, "
    "or avoid it (--directive=--exclude=NODE). If it is only slow, raise --timeout."
)


def doctor(
    folder: str | os.PathLike[str] = ".",
    *,
    accelerator: str = "auto",
    devices: int | str = "auto",
    features: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    timeout: float = TIMEOUT,
) -> Diagnosis:
    """Check whether this machine, or this allocation, is fit to train. It leaves nothing behind.

    In a script that torchrun or srun started, every rank must call it, and all get the same result. A rank
    that cannot reach rank 0 raises instead.

    Args:
        folder: Where runs will be written. It need not exist.
        accelerator: As `trainer.accelerator`. With `cpu`, a GPU that cannot be used is no fault.
        devices: As `trainer.devices`.
        features: As `evaluation.features`. Naming them, or `weights`, makes absent weights a fault.
        weights: As `evaluation.weights`.
        only: The names of the checks to run; by default all.
        skip: The names of checks to leave out.
        timeout: Seconds after which a check counts as hung, and a rank as absent.
    """
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UserError(f"timeout={timeout}: give seconds above 0, and up to {LONGEST_TIMEOUT:g}.")
    trainer = Trainer.given({"accelerator": accelerator, "devices": devices})
    judging = {
        key: os.fspath(value) for key, value in [("features", features), ("weights", weights)] if value
    }
    Judging.given(judging)
    request = Request(
        checks=_chosen(only, skip),
        folder=Path(folder).expanduser().absolute(),
        scratch_name=f".scoresteer-doctor-{secrets.token_hex(4)}",
        accelerator=trainer.accelerator,
        devices=trainer.devices,
        judging=judging,
    )
    try:
        findings = _under_launcher(request, timeout) if processes.launcher() else _alone(request, timeout)
    finally:
        within(REMOVAL_SECONDS, lambda: shutil.rmtree(request.scratch(), ignore_errors=True))
    order = ["ranks", *CHECKS]
    return Diagnosis(findings=sorted(findings, key=lambda found: (order.index(found.check), found.rank)))


def _chosen(only: Iterable[str], skip: Iterable[str]) -> list[str]:
    wanted = _names(only) or CHECKS
    unwanted = _names(skip)
    checks = [check for check in CHECKS if check in wanted and check not in unwanted]
    if not checks:
        raise UserError("No check is left to run. Skip fewer.")
    return checks


def _names(given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in CHECKS:
            raise UserError(f"Unknown check {name!r}. {suggest(name, CHECKS)}")
    return names


def _of_scopes(request: Request, *scopes: str) -> Request:
    checks = [check for check in request.checks if CHECKS[check].scope in scopes]
    return request.model_copy(update={"checks": checks})


def _failed(findings: Sequence[Finding]) -> list[str]:
    return [found.check for found in findings if found.verdict == "fault"]


def _alone(request: Request, timeout: float) -> list[Finding]:
    """Check this machine. The second worker starts a rank for each device, as `train` does."""
    terms = Terms(timeout, os.environ)
    findings = run_checks(_of_scopes(request, "rank", "node", "job"), [], terms)
    return findings + run_checks(_of_scopes(request, "together"), _failed(findings), terms)


def _under_launcher(request: Request, timeout: float) -> list[Finding]:
    """Check this rank, and return the findings of all."""
    from scoresteer.launch.doctor.board import Board  # it imports torch

    allocated = []
    if processes.launcher() == "srun":
        processes.adopt_srun()
        allocated = host_names(os.environ["SLURM_STEP_NODELIST"])
    board = Board(timeout)
    nodes = board.exchange("nodes", node_name(), str, timeout)

    def from_all(topic: str, own: list[Finding]) -> list[Finding]:
        slowest = timeout * (len(request.checks) + 1)  # a rank's checks may all hang
        by_rank = board.exchange(topic, own, list[Finding], slowest)
        return [found for findings in by_rank.values() for found in findings]

    scopes = ["rank"]
    if os.environ["LOCAL_RANK"] == "0":
        scopes.append("node")
    if board.rank == 0:
        scopes.append("job")
    findings = from_all("own", run_checks(_of_scopes(request, *scopes), [], Terms(timeout, os.environ)))
    findings += _without_gpus(findings)

    # On a port of their own, the workers leave no keys in the store by which the caller's ranks may meet.
    ports = board.exchange("ports", _free_port() if board.rank == 0 else 0, int, timeout)
    environment = os.environ | {"MASTER_PORT": str(ports[0]), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    failed = _failed([*findings, *_roll_call(board.present, nodes, allocated)])
    terms = Terms(timeout, environment, is_deserted=lambda: board.has_any("together"))
    findings += from_all("together", run_checks(_of_scopes(request, "together"), failed, terms))
    board.leave()
    return findings + _roll_call(board.present, nodes, allocated)


def _free_port() -> int:
    with socket.create_server(("", 0)) as probe:
        return probe.getsockname()[1]


def _without_gpus(findings: Sequence[Finding]) -> list[Finding]:
    """Return a fault for each rank that would train on the CPU while others have GPUs."""
    gpus = {(found.rank, found.node): found.figures["gpus"] for found in findings if "gpus" in found.figures}
    if not any(gpus.values()):
        return []
    outcome = fault("It sees no GPU, and other ranks do.", "Ask for nodes of one kind, with --gpus-per-node.")
    return [finding("driver", rank, outcome, node) for (rank, node), count in gpus.items() if not count]


def _roll_call(present: Collection[int], nodes: dict[int, str], allocated: Sequence[str]) -> list[Finding]:
    """Return a fault for each rank that is not `present`.

    `nodes` has the node of each rank that ever came, and `allocated` all nodes in order, if they are known.
    """
    world = int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    if len(present) == world:
        return [finding("ranks", 0, ok(f"{world} rank(s) on {world // per_node} node(s) met."), nodes[0])]
    names = dict(enumerate(allocated))
    names |= {rank // per_node: node for rank, node in nodes.items()}
    findings = []
    for rank in sorted(set(range(world)) - set(present)):
        message = "It stopped answering." if rank in nodes else "It never reached rank 0."
        node = names.get(rank // per_node, f"node number {rank // per_node}")
        findings.append(finding("ranks", rank, fault(message, ABSENT), node))
    return findings
