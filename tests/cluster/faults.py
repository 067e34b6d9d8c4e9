"""Runs `scoresteer ARGUMENTS`, given as `-m scoresteer ARGUMENTS`, with one fault in each allocation.

FAULTS lists them as `name@step`. They strike the last rank, in the middle of that step.
"""

import os
import signal
import subprocess
import sys
import time

from scoresteer import ConditionalDSM, ranks, signals
from scoresteer.launch.cli import main

SLURM_PATH = {**os.environ, "PATH": os.environ["SLURM_PATH"]}


def wait_for_signal(*command):
    subprocess.run(command, env=SLURM_PATH, check=True)
    while not signals.received:
        time.sleep(0.05)


def preempt():
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    wait_for_signal("sbatch", *urgent, "--wrap=true")


def warn():
    wait_for_signal("scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"])


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    while True:  # the watchdog wakes a rank to get its stack
        os.kill(os.getpid(), signal.SIGSTOP)


def strike(name, step):
    original = ConditionalDSM.training_step

    def training_step(module, *arguments):
        if module.global_step == step - 1 and ranks.rank() == ranks.count() - 1:
            globals()[name]()
        return original(module, *arguments)

    ConditionalDSM.training_step = training_step


if __name__ == "__main__":
    faults = os.environ["FAULTS"].split()[int(os.environ.get("SLURM_RESTART_COUNT", 0)) :]
    if faults:
        name, _, step = faults[0].partition("@")
        strike(name, int(step))
    del sys.argv[1:3]
    main()
