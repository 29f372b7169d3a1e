"""The group of all processes. At each all-gather, every process also says where it is.

Each of XLA's collectives follows such an all-gather directly, with no code of the user's between
them. So whatever a process does next, even if it fails or ends, is another all-gather, and never
leaves the others inside a collective that it does not join.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

from oarlock.base.ranks import rank, world_size
from oarlock.distributed.errors import PeerError, ProcessError, lost_peer, summary
from oarlock.distributed.exchange import Exchange
from oarlock.distributed.group import ProcessGroup

# How long a process that has failed waits to tell the others, before it ends all the same.
_PATIENCE_SECONDS = 15


class _Status(IntEnum):
    WAITING = 0
    OPTIONAL = 1
    """It goes on alone, unless all the others are at the same tag."""
    LEAVING = 2
    ENDING = 3


class _Message(NamedTuple):
    """What a process sends. With a status from LEAVING on, `value` is its error or None."""

    status: int
    tag: str
    signal: int
    value: Any


class World(ProcessGroup):
    """This process's side of the group of all processes."""

    def __init__(self) -> None:
        self._signal = self._agreed_signal = 0
        self._exchange: Exchange | None = None
        self._broken = self._parted = False

    @property
    def rank(self) -> int:
        return rank()

    @property
    def size(self) -> int:
        return world_size()

    def all_gather_bytes(self, tag: str, value: Any, data: bytes) -> tuple[list[Any], list[bytes]]:
        while True:
            messages, payloads = self._send(_Status.WAITING, tag, value, data)
            _raise_if_left(messages, tag)
            if all(each.status == _Status.WAITING for each in messages):
                break
        for other, message in enumerate(messages):
            if message.tag != messages[0].tag:
                raise ProcessError(
                    f"Process 0 is at {messages[0].tag}, but process {other} is at {message.tag}. "
                    "Every process must make the same calls of train(), in the same order."
                )
        return [each.value for each in messages], payloads

    def all_come_to(self, tag: str) -> bool:
        while True:
            messages, _ = self._send(_Status.OPTIONAL, tag, None)
            first = next(each for each in messages if each.status == _Status.OPTIONAL)
            if first.tag == tag:
                return all(each[:2] == first[:2] for each in messages)

    def broadcast(self, tag: str, make: Callable[[], bytes], source: int = 0) -> bytes:
        payload = make() if rank() == source else b""
        size = self.all_gather(tag, len(payload))[source]
        with self._connection() as exchange:
            return exchange.broadcast(payload, size)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._leave_after(error, _Status.LEAVING)
            raise
        _raise_if_failed(self._leave(_Status.LEAVING, None))

    def share_signal(self, number: int | None) -> None:
        self._signal = number or 0
        if number is None:
            self._agreed_signal = 0

    def agreed_signal(self, own: int | None) -> int | None:
        return self._agreed_signal or None

    def part(self, error: BaseException | None) -> bool:
        """Wait for the others to end too. Returns whether JAX's own shutdown can be trusted to."""
        if not (self._parted or self._broken):
            self._parted = True
            if error is not None:
                self._leave_after(error, _Status.ENDING)
            else:
                # Gloo gives up on a root that works alone for long. JAX's shutdown waits on.
                with suppress(PeerError):
                    self._leave(_Status.ENDING, None)
                self._broken = False
        return not self._broken

    def _leave(self, status: _Status, failure: str | None) -> list[_Message]:
        while True:
            messages, _ = self._send(status, "", failure)
            if all(message.status >= status for message in messages):
                return messages

    def _leave_after(self, error: BaseException, status: _Status) -> None:
        def leave() -> None:
            with suppress(PeerError):
                self._leave(status, blamed(error))

        # The others may be stuck in code of the user's, and a collective cannot be called off.
        thread = threading.Thread(target=leave, name="oarlock-leaving", daemon=True)
        try:
            thread.start()
            thread.join(_PATIENCE_SECONDS)
        finally:
            self._broken |= thread.is_alive()

    def _send(
        self, status: _Status, tag: str, value: Any, payload: bytes = b""
    ) -> tuple[list[_Message], list[bytes]]:
        text = json.dumps([status, tag, self._signal, value]).encode()
        with self._connection() as exchange:
            heard = [each.partition(b"\n") for each in exchange.gather(text + b"\n" + payload)]
        messages = [_Message(*json.loads(each[0])) for each in heard]
        self._agreed_signal = max(message.signal for message in messages)
        return messages, [each[2] for each in heard]

    @contextmanager
    def _connection(self) -> Iterator[Exchange]:
        if self._broken:
            raise lost_peer()
        try:
            self._exchange = self._exchange or Exchange()
            yield self._exchange
        except BaseException as error:
            self._broken = True
            if isinstance(error, Exception):
                raise lost_peer(error) from None
            raise


def blamed(error: BaseException) -> str:
    """What the other processes are told of an error in this one."""
    if isinstance(error, PeerError):
        return str(error)
    return f"Process {rank()} failed with {summary(error)}"


def _raise_if_failed(messages: Sequence[_Message]) -> None:
    for message in messages:
        if message.status >= _Status.LEAVING and message.value:
            raise PeerError(message.value)


def _raise_if_left(messages: Sequence[_Message], tag: str) -> None:
    _raise_if_failed(messages)
    for other, message in enumerate(messages):
        if message.status >= _Status.LEAVING:
            raise ProcessError(
                f"Process {other} has finished, while process {rank()} waits for it at {tag}. "
                "Every process must make the same calls of train()."
            )


WORLD = World()
