"""What the ranks' hosts exchange in a step, and what they settle before they meet."""

import ipaddress
import json
import os
import resource
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from scoresteer import ranks
from scoresteer.errors import UserError
from scoresteer.launch import rendezvous
from scoresteer.optim import tally
from scoresteer.records.run import Run
from tests.support import spawn, train_arguments

COUNTING = """
import json, os, signal
import torch.distributed as dist
import scoresteer as ss
from scoresteer import ranks
from scoresteer.optim import tally

tally.SLOW_STEP_SECONDS = 1e6  # however busy the machine
tally.SECONDS_PER_RANK = 1e-9
blocking = []

def count(name, collective):
    def counted(*arguments, **options):
        if ranks.host_group() in [*options.values(), *arguments[2:]] and not options.get("async_op"):
            blocking.append(name)
        return collective(*arguments, **options)
    return counted

for name in "all_reduce all_gather barrier broadcast broadcast_object_list gather gather_object".split():
    setattr(dist, name, count(name, getattr(dist, name)))

class Counting(ss.ConditionalDSM):
    def losses(self, *arguments):
        if self.training:
            with open(f"{os.environ['COUNTS']}-{self.global_rank}", "a") as file:
                print(json.dumps(blocking), file=file)
            blocking.clear()
        if self.global_rank == 1 and self.global_step == 11:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().losses(*arguments)
"""


def test_a_steady_step_waits_for_no_host_and_a_signal_stops_all_a_step_later(tiny_shards, tmp_path):
    run = Run(tmp_path / "run")
    (tmp_path / "counting.py").write_text(COUNTING)
    job = [
        f"task={tmp_path}/counting.py:Counting",
        "trainer={devices: 2, max_steps: 99, max_time: 9999, log_every_n_steps: 10, val_check_interval: 99}",
        "evaluation.every=0",
        "checkpoint.every=0",
    ]
    env = os.environ | {"COUNTS": str(tmp_path / "counts")}
    spawn(*train_arguments(tiny_shards, run.path, *job), status=128 + signal.SIGTERM, env=env)
    assert list(run.checkpoints()) == [13]
    for rank in range(2):
        by_step = [json.loads(line) for line in (tmp_path / f"counts-{rank}").read_text().splitlines()]
        assert len(by_step) == 13
        assert [step for step in range(1, 13) if by_step[step]] == [1, 10]  # planning saves, and logging
        # At a logging step nothing passes round a ring.
        assert set(by_step[10]) == {"gather", "broadcast", "broadcast_object_list"}
        assert len(by_step[10]) <= 12


@pytest.mark.parametrize(
    ("world", "step_seconds", "delay"), [(2, 0.1, 1), (512, 0.1, 6), (512, 1e-6, 32), (512, 60, 0)]
)
def test_an_exchange_is_read_once_it_has_had_its_time(monkeypatch, world, step_seconds, delay):
    now = SimpleNamespace(step=0)
    delays = []

    def start_most(values):
        started = now.step
        return lambda: delays.append(now.step - started) or values

    monkeypatch.setattr(ranks, "count", lambda: world)
    monkeypatch.setattr(ranks, "start_most", start_most)
    monkeypatch.setattr(tally, "time", SimpleNamespace(monotonic=lambda: now.step * step_seconds))
    figure = tally.Tally()
    for now.step in range(1, 200):
        assert now.step - 2 * delay <= figure.update(now.step) <= now.step
    assert delays[:2] == [0, 0] and set(delays[2:]) == {delay}


@pytest.fixture
def meeting(monkeypatch):
    """The environment of a rank whose first node is this machine."""
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.1.1", "MASTER_PORT": "1"})
    return dist.HashStore()


def test_gloo_stays_on_the_loopback_of_one_machine_and_obeys_the_user(meeting):
    rendezvous.choose_interface(meeting, rank=1, world=2)
    addresses = psutil.net_if_addrs()[os.environ["GLOO_SOCKET_IFNAME"]]
    assert "127.0.0.1" in [entry.address for entry in addresses]
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    rendezvous.choose_interface(meeting, rank=0, world=2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"


def test_a_first_node_that_knows_itself_as_a_loopback_takes_its_route_to_the_last_rank(meeting):
    outward = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback
    }
    if not outward:
        pytest.skip("this machine has only a loopback")
    name, address = outward.popitem()
    meeting.set("address", address)
    rendezvous.choose_interface(meeting, rank=0, world=2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == name


def test_the_limit_on_open_files_is_raised_or_the_job_refused():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        rendezvous.allow_open_files(512)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 5 * 512
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UserError, match=r"512 ranks need 2,816.*ulimit"),
    ):
        patch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
        rendezvous.allow_open_files(512)
