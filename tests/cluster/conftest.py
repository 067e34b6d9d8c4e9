"""A real SLURM cluster of two nodes on loopback, with its own ports, key and state."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg={folder}/mail
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP GraceTime=300
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture(scope="module")
def slurm():
    """Starts the cluster, and gives a function that returns a SLURM command's output."""
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        stop = pytest.fail if os.environ.get("SCORESTEER_REQUIRE_SLURM") else pytest.skip
        stop("needs SLURM (Debian's slurm-wlm and munge), and root to start a cluster")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        with ExitStack() as probes:
            ports = [
                probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for _ in range(3)
            ]
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, host=host))
        (folder / "mail").write_text(f'#!/bin/sh\necho "$@" >> {folder}/mail.log\n')
        (folder / "mail").chmod(0o700)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(1024))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        # The nodes' names are SLURM's alone and do not resolve, so ranks meet on loopback.
        for name, value in {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }.items():
            patch.setenv(name, value)

        def start(*command):
            daemon = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(daemon.terminate)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()),
        )
        wait_for((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node1")
        start("slurmd", "-D", "-N", "node2")
        wait_for(lambda: output("sinfo", "--noheader", "--states=idle", "--format=%D") == "2", 60)
        yield output
        output("scancel", "--partition=main")
        wait_for(lambda: not output("squeue", "--noheader"), 90)
