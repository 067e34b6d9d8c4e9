"""How the guards of a job hear from each other. At each tick, each sends rank 0's one line, and gets one."""

import socket
from contextlib import suppress
from dataclasses import asdict, replace

from scoresteer.watchdog.channel import Channel
from scoresteer.watchdog.verdict import Verdict, judge
from scoresteer.watchdog.vitals import Report


class Alone:
    """The guard of a lone process, or of a rank that has not met the others. `world` counts the ranks."""

    def __init__(self, world: int, limit: float) -> None:
        self.world = world
        self.limit = limit

    def decide(self, own: Report, seconds: float) -> Verdict | None:
        """Return why the job must end, if it must. `seconds` have passed since the last call."""
        return judge([own], self.world, self.limit)

    def announce(self, verdict: Verdict) -> bool:
        """Tell the guards that follow this one, and return whether there are any."""
        return False

    def is_led(self) -> bool:
        """Return whether another guard has given the verdict, and is still reporting it."""
        return False


class Leader(Alone):
    """The guard of rank 0, which judges the reports of all."""

    def __init__(self, listener: socket.socket, token: str, world: int, limit: float) -> None:
        super().__init__(world, limit)
        listener.setblocking(False)
        self.listener = listener
        self.token = token
        self.channels: list[Channel] = []
        self.reports: dict[Channel, Report] = {}

    def decide(self, own: Report, seconds: float) -> Verdict | None:
        with suppress(OSError):  # until none is left
            while True:
                self.channels.append(Channel(self.listener.accept()[0], self.token))
        for report in self.reports.values():
            report.unheard += seconds
        for channel in self.channels:
            for message in channel.receive():
                self.reports[channel] = Report(**message)
        self.channels = [channel for channel in self.channels if channel.is_open]
        self.reports = {channel: report for channel, report in self.reports.items() if channel.is_open}
        for channel in self.reports:
            channel.send({"host": own.host})
        return judge([own, *self.reports.values()], self.world, self.limit)

    def announce(self, verdict: Verdict) -> bool:
        for channel in self.reports:
            channel.send({"verdict": asdict(verdict)})
        return bool(self.reports)


class Follower(Alone):
    """The guard of another rank. It judges for itself only once the leader is gone or silent."""

    def __init__(self, connection: socket.socket, token: str, world: int, limit: float) -> None:
        super().__init__(world, limit)
        self.channel = Channel(connection, token)
        self.leader = Report(rank=0, host="the first node")
        self.was_told = False

    def decide(self, own: Report, seconds: float) -> Verdict | None:
        self.channel.send(asdict(own))
        self.leader.unheard += seconds
        for message in self.channel.receive():
            if "verdict" in message:
                self.was_told = True
                return Verdict(**message["verdict"])
            self.leader = replace(self.leader, host=message["host"], unheard=0.0)
        if not self.channel.is_open:
            return super().decide(own, seconds)
        if self.leader.unheard >= self.limit:
            return judge([self.leader, own], self.world, self.limit)
        return None

    def is_led(self) -> bool:
        self.channel.receive()
        return self.was_told and self.channel.is_open
