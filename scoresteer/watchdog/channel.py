"""Messages to and among guards: lines of JSON on a socket that never blocks."""

import json
import socket
from contextlib import suppress
from typing import Any

LONGEST = 2**16  # bytes of a message
Message = dict[str, Any]


class Channel:
    """One end of a connection. Messages without its `token` are dropped, since a port is open to anyone."""

    def __init__(self, connection: socket.socket, token: str = "") -> None:
        connection.setblocking(False)
        self.connection = connection
        self.token = token
        self.descriptors: list[int] = []  # the open files that came with messages
        self._unread = b""

    @property
    def is_open(self) -> bool:
        return self.connection.fileno() >= 0

    def close(self) -> None:
        self.connection.close()

    def send(self, message: Message, descriptor: int | None = None) -> None:
        """Send a message, and with it an open file, unless the other end is gone or has stopped reading."""
        line = json.dumps(message | {"token": self.token}).encode() + b"\n"
        with suppress(OSError):
            if descriptor is None:
                self.connection.send(line)
            else:
                socket.send_fds(self.connection, [line], [descriptor])

    def receive(self) -> list[Message]:
        """Return the messages that have come since the last call."""
        if not self.is_open:
            return []
        try:
            data, descriptors, _, _ = socket.recv_fds(self.connection, LONGEST, 1)
        except BlockingIOError:
            return []
        except OSError:
            self.close()
            return []
        self.descriptors += descriptors
        *lines, self._unread = (self._unread + data).split(b"\n")
        if not data or len(self._unread) > LONGEST:
            self.close()
        messages = []
        for line in lines:
            with suppress(ValueError, RecursionError):
                message = json.loads(line)
                if isinstance(message, dict) and message.pop("token", None) == self.token:
                    messages.append(message)
        return messages
