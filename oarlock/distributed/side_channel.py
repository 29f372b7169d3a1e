"""Requests to another process over TCP, which a thread answers whatever that process is doing.

A collective needs every process, and cannot be called off. A request here needs no help from the
other's main thread or from XLA, and giving it up leaves nothing behind.
"""

import json
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.distributed import addresses

_SILENCE_SECONDS = 60
_LONGEST_REQUEST = 1 << 16
# The limit on silence holds for each `sendall` as a whole.
_CHUNK = 1 << 22

Reply = tuple[Any, NDArray[Any] | None]
"""Plain JSON, and any array that has been asked for."""
Address = tuple[str, int, str]
"""A host, a port, and the token that a request must begin with."""


def listen(reply_to: Callable[..., Reply]) -> Address:
    """Answer requests until this process ends, one at a time."""
    listener, token = addresses.listening_socket(), secrets.token_hex(16)

    # It starts no thread for a request, since Python 3.12 allows none in an exit function.
    def serve() -> None:
        while True:
            # The process that has asked finds the connection closed, and raises.
            with suppress(Exception), listener.accept()[0] as connection:
                _answer(connection, token, reply_to)

    threading.Thread(target=serve, name="oarlock-side-channel", daemon=True).start()
    host, port, *_ = listener.getsockname()
    return host, port, token


def ask(
    address: Address,
    request: list[Any],
    into: NDArray[Any] | None = None,
    seconds: float = _SILENCE_SECONDS,
) -> Any:
    """The answer to plain JSON. Any array fills `into`. It raises OSError if no whole reply comes.

    Args:
        seconds: The longest silence. A process is silent while one of its calls holds the GIL.
    """
    host, port, token = address
    with (
        socket.create_connection((host, port), seconds) as connection,
        connection.makefile("rb") as replies,
    ):
        connection.sendall(f"{token}{json.dumps(request)}\n".encode())
        if (line := replies.readline()).endswith(b"\n"):
            answer, has_array = json.loads(line)
            if not has_array or into is None:
                return answer
            if replies.readinto(_bytes_of(into)) == into.nbytes:
                return answer
    raise ConnectionError("the connection was closed")


def _answer(connection: socket.socket, token: str, reply_to: Callable[..., Reply]) -> None:
    connection.settimeout(_SILENCE_SECONDS)
    with connection.makefile("rb") as requests:
        line = requests.readline(_LONGEST_REQUEST)
    if secrets.compare_digest(line[: len(token)], token.encode()):
        answer, array = reply_to(*json.loads(line[len(token) :]))
        connection.sendall(f"{json.dumps([answer, array is not None])}\n".encode())
        data = b"" if array is None else _bytes_of(array)
        for start in range(0, len(data), _CHUNK):
            connection.sendall(data[start : start + _CHUNK])


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
