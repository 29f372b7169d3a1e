"""The group of all processes. At each all-gather, every process also says where it is.

Each of XLA's collectives follows such an all-gather directly, with no code of the user's between
them. So whatever a process does next, even if it fails or ends, is another all-gather, and never
leaves the others inside a collective that it does not join. Only a training step may go without,
and `before_next_exchange` then has a process join that step first. The user's own collectives
follow an all-gather too.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from oarlock.base.ranks import rank, world_size
from oarlock.base.shards import Box, LazyArray
from oarlock.distributed import user_collectives
from oarlock.distributed.errors import PeerError, ProcessError, lost_peer, summary
from oarlock.distributed.exchange import Exchange, spec_of
from oarlock.distributed.group import ProcessGroup
from oarlock.distributed.peers import Peers, unreadable
from oarlock.distributed.serving import Offer

# How long a process that has failed waits to tell the others, before it ends all the same.
_PATIENCE_SECONDS = 15
_SHARDING = "the sharding of the weights"
_USERS_COLLECTIVE = "a collective of your own"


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
        self._first: Callable[[bool], None] | None = None
        self.peers = Peers()
        # The thread that is in a `together` block.
        self._training: threading.Thread | None = None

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
                    + _way_out(messages[0].tag, message.tag)
                )
        return [each.value for each in messages], payloads

    def all_come_to(self, tag: str) -> bool:
        if self.peers.progress.is_quiet and self.peers.some_have_gone_on():
            return False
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
        outer, self._training = self._training, threading.current_thread()
        try:
            yield
        except BaseException as error:
            self._leave_after(error, _Status.LEAVING)
            raise
        finally:
            self._training = outer
        _raise_if_failed(self._leave(_Status.LEAVING, None))

    def before_next_exchange(self, callback: Callable[[bool], None] | None) -> None:
        self._first = callback

    def note_change(self) -> None:
        self.peers.holders.unpin()
        self.peers.progress.note_change()

    def open_side_channel(self) -> None:
        """Every process must, before any reads weights alone."""
        self.peers.addresses = self.all_gather(_SHARDING, self.peers.own_address())

    def share(self, owner: object, offer: Offer) -> Callable[[str, Any], LazyArray]:
        """Offer spread arrays to all. Every process must, and any may then read them alone.

        The result takes the name of such an array, and this process's side of it.
        """
        holders = self.peers.holders
        heard = self.all_gather(_SHARDING, (holders.number_of(owner), holders.next_number))
        known, free = zip(*heard, strict=True)
        # If one process has come with another pool, its old one must not read the others' any more.
        number = known[0] if len(set(known)) == 1 and known[0] is not None else max(free)
        holders.add(number, owner, offer)
        self.all_gather(_SHARDING)
        return partial(self._whole, number)

    def gather(self, tag: str, array: Any) -> NDArray[Any]:
        """The whole of a spread array, for which every process must ask."""
        self.all_gather(tag)
        with self._connection():
            return np.array(_gathering(array.sharding.mesh)(array).addressable_data(0))

    def _whole(self, number: int, name: str, array: Any) -> LazyArray:
        whole = self.peers.whole(number, name, array)

        def read(box: Box) -> NDArray[Any]:
            if self._training not in (None, threading.current_thread()):
                raise unreadable(name, "only the thread that trains can ask them for it meanwhile")
            return whole.read(box)

        return LazyArray(whole.shape, whole.dtype, read)

    def before_users_collective(self) -> None:
        """Wait for all to come to it, since one may first need the others for a write or a test."""
        own = self._training or threading.main_thread()
        if threading.current_thread() is own and not self._parted:
            self.all_gather(_USERS_COLLECTIVE)

    def before_users_array(self) -> None:
        """A global array is for a program of all processes, which one at the step never joins."""
        if threading.current_thread() is self._training and not (
            self.peers.progress.is_quiet and self.peers.have_followed()
        ):
            self._catch_up(is_failing=False)

    def _catch_up(self, *, is_failing: bool) -> None:
        first, self._first = self._first, None
        if first:
            first(is_failing)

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
        self._catch_up(is_failing=failure is not None)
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
        self._catch_up(is_failing=False)
        text = json.dumps([status, tag, self._signal, value]).encode()
        with self._connection() as exchange:
            heard = [each.partition(b"\n") for each in exchange.gather(text + b"\n" + payload)]
        self.peers.holders.unpin()
        self.peers.progress.note_exchange()
        messages = [_Message(*json.loads(each[0])) for each in heard]
        self._agreed_signal = max(message.signal for message in messages)
        return messages, [each[2] for each in heard]

    @contextmanager
    def _connection(self) -> Iterator[Exchange]:
        if self._broken:
            raise lost_peer()
        try:
            if self._exchange is None:
                self._exchange = Exchange()
                user_collectives.watch()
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


@cache
def _gathering(mesh: Any) -> Any:
    return jax.jit(lambda each: each, out_shardings=NamedSharding(mesh, spec_of()))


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
                + _way_out(tag)
            )


def _way_out(*tags: str) -> str:
    if _USERS_COLLECTIVE in tags:
        return "Every process must come to that collective, so return or raise only after it."
    return "Every process must make the same calls of train(), in the same order."


WORLD = World()
