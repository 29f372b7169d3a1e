"""Meetings, at which every process says where it is and learns what the others have found.

Each collective follows a meeting directly, with no code of the user's between them. So whatever
a process does next, even if it fails or ends, is another meeting, and never leaves the others
inside a collective that it does not join.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

from oarlock.base.ranks import rank
from oarlock.distributed.errors import PeerError, ProcessError, lost_peer, summary
from oarlock.distributed.exchange import Exchange

# How long a process that has failed waits to tell the others, before it ends all the same.
_PATIENCE_SECONDS = 15


class _Mood(IntEnum):
    WAITING = 0
    PASSING_BY = 1
    LEAVING = 2
    ENDING = 3


class _Word(NamedTuple):
    """What a process says. With a mood from LEAVING on, `value` is its error or None."""

    mood: int
    place: str
    signal: int
    value: Any


class Team:
    """This process's side of the meetings.

    Attributes:
        signal: One that this process has received, which each meeting passes on, or 0.
        agreed_signal: The same for all processes, as of the latest meeting.
    """

    def __init__(self) -> None:
        self.signal = self.agreed_signal = 0
        self._exchange: Exchange | None = None
        self._broken = self._parted = False

    def meet(self, place: str, value: Any = None) -> list[Any]:
        """Each process's `value`, which is plain JSON, once all have come to `place`."""
        return self.trade(place, value, b"")[0]

    def trade(self, place: str, value: Any, payload: bytes) -> tuple[list[Any], list[bytes]]:
        """As `meet`, with each process's payload besides."""
        while True:
            words, payloads = self._say(_Mood.WAITING, place, value, payload)
            _raise_if_left(words, place)
            if all(word.mood == _Mood.WAITING for word in words):
                break
        for other, word in enumerate(words):
            if word.place != words[0].place:
                raise ProcessError(
                    f"Process 0 is at {words[0].place}, but process {other} is at {word.place}. "
                    "Every process must make the same calls of train(), in the same order."
                )
        return [word.value for word in words], payloads

    def all_come_to(self, place: str) -> bool:
        """Whether every process is at `place`. If not, the others wait while this one works."""
        while True:
            words, _ = self._say(_Mood.PASSING_BY, place, None)
            first = next(word for word in words if word.mood == _Mood.PASSING_BY)
            if first.place == place:
                return all(word[:2] == first[:2] for word in words)

    def require_same(self, place: str, facts: dict[str, Any]) -> None:
        """Refuse `facts` that differ between processes."""
        first, *others = self.meet(place, facts)
        for other, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ProcessError(
                        f"At {place}, {name} is {value!r} in process 0, but {theirs.get(name)!r} "
                        f"in process {other}. Give every process the same."
                    )

    def broadcast(self, place: str, source: int, make: Callable[[], bytes]) -> bytes:
        """What `make` gives in process `source`, which alone calls it."""
        payload = make() if rank() == source else b""
        size = self.meet(place, len(payload))[source]
        with self._connection() as exchange:
            return exchange.broadcast(payload, size)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all processes leave at once, and all with an error if one raises."""
        try:
            yield
        except BaseException as error:
            self._leave_after(error, _Mood.LEAVING)
            raise
        _raise_if_failed(self._leave(_Mood.LEAVING, None))

    def part(self, error: BaseException | None) -> bool:
        """Wait for the others to end too. Returns whether JAX's own shutdown can be trusted to."""
        if not (self._parted or self._broken):
            self._parted = True
            if error is not None:
                self._leave_after(error, _Mood.ENDING)
            else:
                # Gloo gives up on a root that works alone for long. JAX's shutdown waits on.
                with suppress(PeerError):
                    self._leave(_Mood.ENDING, None)
                self._broken = False
        return not self._broken

    def _leave(self, mood: _Mood, failure: str | None) -> list[_Word]:
        while True:
            words, _ = self._say(mood, "", failure)
            if all(word.mood >= mood for word in words):
                return words

    def _leave_after(self, error: BaseException, mood: _Mood) -> None:
        def leave() -> None:
            with suppress(PeerError):
                self._leave(mood, blamed(error))

        # The others may be stuck in code of the user's, and a collective cannot be called off.
        thread = threading.Thread(target=leave, name="oarlock-leaving", daemon=True)
        try:
            thread.start()
            thread.join(_PATIENCE_SECONDS)
        finally:
            self._broken |= thread.is_alive()

    def _say(
        self, mood: _Mood, place: str, value: Any, payload: bytes = b""
    ) -> tuple[list[_Word], list[bytes]]:
        text = json.dumps([mood, place, self.signal, value]).encode()
        with self._connection() as exchange:
            heard = [each.partition(b"\n") for each in exchange.gather(text + b"\n" + payload)]
        words = [_Word(*json.loads(each[0])) for each in heard]
        self.agreed_signal = max(word.signal for word in words)
        return words, [each[2] for each in heard]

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


def _raise_if_failed(words: Sequence[_Word]) -> None:
    for word in words:
        if word.mood >= _Mood.LEAVING and word.value:
            raise PeerError(word.value)


def _raise_if_left(words: Sequence[_Word], place: str) -> None:
    _raise_if_failed(words)
    for other, word in enumerate(words):
        if word.mood >= _Mood.LEAVING:
            raise ProcessError(
                f"Process {other} has finished, while process {rank()} waits for it at {place}. "
                "Every process must make the same calls of train()."
            )


TEAM = Team()
