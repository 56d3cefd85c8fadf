"""A private line between a supervisor and its child."""

from __future__ import annotations

import json
import socket
import struct
import sys
from typing import Any

_LENGTH = struct.Struct("!Q")


class Channel:
    """JSON messages over one end of a socket pair, which has no address for others to reach.

    Nothing is read ahead, so `socket` can carry other traffic between messages.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        # The user's code may have called socket.setdefaulttimeout.
        end.settimeout(None)
        end.set_inheritable(False)

    @classmethod
    def inherited(cls, descriptor: int) -> Channel:
        """The child's end, given the number that it had in the supervisor."""
        if sys.platform == "win32":
            return cls(socket.fromshare(sys.stdin.buffer.read()))
        return cls(socket.socket(fileno=descriptor))

    def send(self, **message: Any) -> None:
        body = json.dumps(message).encode()
        self.socket.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> dict[str, Any]:
        """The next message. Raises ConnectionError if the other side has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        message: dict[str, Any] = json.loads(self._read(length))
        return message

    def close(self) -> None:
        self.socket.close()

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (part := self.socket.recv(length - len(data))):
                raise ConnectionError("the other process has gone")
            data += part
        return data
