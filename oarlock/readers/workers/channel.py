"""Whole messages over a socket."""

import socket
import struct
from collections.abc import Callable
from typing import Any

_LENGTH = struct.Struct("<Q")


class Channel:
    """Sends and receives messages, and raises EOFError once the other end is gone.

    If the socket has a timeout, `while_waiting` is called whenever that passes, and may raise.
    """

    def __init__(self, end: socket.socket, while_waiting: Callable[[], None] = lambda: None):
        self._end, self._while_waiting = end, while_waiting

    def send(self, message: bytes) -> None:
        """Send all of `message`."""
        self._move(self._end.send, memoryview(_LENGTH.pack(len(message)) + message))

    def receive(self) -> bytearray:
        """Wait for the next message."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def _read(self, length: int) -> bytearray:
        content = bytearray(length)
        self._move(self._end.recv_into, memoryview(content))
        return content

    def _move(self, transfer: Callable[[Any], int], rest: memoryview) -> None:
        while rest:
            try:
                moved = transfer(rest)
            except TimeoutError:
                self._while_waiting()
                continue
            except ConnectionError:
                moved = 0
            if not moved:
                raise EOFError
            rest = rest[moved:]
