"""The process that runs checks: `python -m scoresteer.launch.doctor.worker REQUEST LOG`."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch

from scoresteer.errors import UserError
from scoresteer.host import Layout
from scoresteer.jobs.checks import collectives, driver, folder
from scoresteer.jobs.failures import explain
from scoresteer.launch import processes
from scoresteer.launch.doctor.plan import CHECKS, Event, Request, blocked
from scoresteer.records.diagnosis import Outcome, fault, skipped
from scoresteer.settings.evaluation import Judging
from scoresteer.settings.job import Trainer

LONGEST_REASON = 400  # characters of a library's error


class Worker:
    """Each check is the method of its name. They import what is slow, so that its errors are findings too."""

    def __init__(self, request: Request, log: Path, stack: ExitStack) -> None:
        self.request = request
        self.log = log
        self.stack = stack
        asked = Trainer.given({"accelerator": request.accelerator, "devices": request.devices})
        self.settings = processes.with_granted_gpus(asked)

    def run(self) -> None:
        failed: list[str] = []
        for check in self.request.checks:
            event = Event(check=check, rank=processes.rank(), vital=self._is_vital(check))
            self._tell(event)
            skip = blocked(check, failed)
            outcomes = [skip] if skip else self._attempt(check)
            self._tell(event.model_copy(update={"outcomes": outcomes}))
            if any(outcome.verdict == "fault" for outcome in outcomes):
                failed.append(check)

    def _is_vital(self, check: str) -> bool:
        if check == "compiler":  # by default only a GPU's blocks are compiled
            return self.settings.accelerator != "cpu" and torch.cuda.is_available()
        return check != "wandb"

    def _tell(self, event: Event) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")

    def _attempt(self, check: str) -> list[Outcome]:
        try:
            return getattr(self, check)()
        except Exception as error:
            outcomes = [_failure(check, error)]
        if CHECKS[check].scope == "together":  # the ranks are out of step now, and could only hang
            self._tell(Event(check=check, rank=processes.rank(), outcomes=outcomes))
            os._exit(0)
        return outcomes

    @cached_property
    def devices(self) -> list[torch.device]:
        """The device that training would give this rank; with no launcher, those of all the node's ranks."""
        if processes.launcher():
            return [processes.rank_device(self.settings, int(os.environ["LOCAL_WORLD_SIZE"]))]
        count = processes.ranks_wanted(self.settings)
        first = processes.rank_device(self.settings, count)
        return [first] if first.type == "cpu" else [torch.device("cuda", index) for index in range(count)]

    @cached_property
    def layout(self) -> Layout:
        """The ranks' layout, once they have met as they do for training."""
        return self.stack.enter_context(processes.joined(self.settings))

    def _on_each_device(self, name: str, check: Callable[[torch.device], Outcome]) -> list[Outcome]:
        outcomes = []
        for device in self.devices:
            try:
                outcomes.append(check(device))
            except RuntimeError as error:
                outcomes.append(_failure(name, error, f"{device}: "))
        return outcomes

    def driver(self) -> list[Outcome]:
        on_cpu = self.settings.accelerator == "cpu"
        try:
            first = self.devices[0]
        except UserError as error:
            if on_cpu or torch.cuda.is_available():
                return [fault(str(error), "")]
            return [driver.unusable("GPUs were asked for, but torch can use none.")]
        if first.type == "cpu":
            return [driver.check_cpu(chosen=on_cpu)]
        return self._on_each_device("driver", driver.check_gpu)

    def arithmetic(self) -> list[Outcome]:
        if self.devices[0].type == "cpu":
            return [skipped("There is no GPU to compare with the CPU.")]
        from scoresteer.jobs.checks.arithmetic import check_arithmetic

        return self._on_each_device("arithmetic", check_arithmetic)

    def compiler(self) -> list[Outcome]:
        from scoresteer.jobs.checks.arithmetic import check_compiler

        return [check_compiler(self.devices[0])]

    def folder(self) -> list[Outcome]:
        return [folder.check_space(self._scratch())]

    def locks(self) -> list[Outcome]:
        return [folder.check_locks(self._scratch())]

    def links(self) -> list[Outcome]:
        return [folder.check_links(self._scratch())]

    def speed(self) -> list[Outcome]:
        nodes = int(os.environ.get("WORLD_SIZE", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return [folder.check_speed(self._scratch(), nodes)]

    def _scratch(self) -> Path:
        scratch = self.request.scratch()
        scratch.mkdir(exist_ok=True)
        return scratch

    def features(self) -> list[Outcome]:
        from scoresteer.jobs.checks.features import check_features

        return [check_features(Judging.given(self.request.judging), self.devices[0])]

    def wandb(self) -> list[Outcome]:
        from scoresteer.jobs.checks.wandb import check_wandb

        return [check_wandb()]

    def gloo(self) -> list[Outcome]:
        return self._together(collectives.check_gloo)

    def sharing(self) -> list[Outcome]:
        return self._together(lambda: folder.check_sharing(self.request.scratch()))

    def nccl(self) -> list[Outcome]:
        if self.layout.device.type == "cpu":
            return [skipped("NCCL connects GPUs, and none is in use.")]
        return self._together(lambda: collectives.check_nccl(self.layout.device))

    def _together(self, check: Callable[[], Outcome]) -> list[Outcome]:
        if self.layout.nodes * self.layout.per_node == 1:
            return [skipped("One rank does not need it. To try several, use srun, torchrun or --devices.")]
        return [check()]


def _failure(check: str, error: Exception, prefix: str = "") -> Outcome:
    reason = explain(error) or f"{type(error).__name__}: {error}"
    first_paragraph = reason.strip().partition("\n\n")[0]
    return fault(prefix + " ".join(first_paragraph.split())[:LONGEST_REASON], CHECKS[check].remedy)


def _follow_supervisor() -> None:
    """End this process and all that it started when standard input closes, as it does if `doctor` dies."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(request: str, log: str) -> None:
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    with ExitStack() as stack:
        Worker(Request.model_validate_json(request), Path(log), stack).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
