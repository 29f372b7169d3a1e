"""How often each random reader has been read within a pass, so that the next time differs.

A round is one reading of a reader, from its start. A reader's next round begins once an earlier one
has ended. Readings that run side by side share theirs, which keeps them aligned. Each thread, and
each of the streams that are read side by side, counts in a `Branch`, so timing plays no part.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

Round = tuple[int, ...]
"""Empty for a reader's first round in a pass."""


class Rounds:
    """The rounds of one reading of a pass.

    Attributes:
        generators: The states of the global random generators at the start of a training pass.
            Test data has none. It is None outside a pass, where no rounds are counted.
        fresh: False in a pass that is resumed from a version whose rounds all drew alike.
        starts, shards: How many random readers, and how many shards, have been started.
        unseeded: The mappers without a seed that are being read, in any branch.
    """

    def __init__(
        self, generators: Mapping[str, Any] | None, *, fresh: bool = True, prefix: Round = ()
    ) -> None:
        self.generators, self.fresh = generators, fresh
        self.starts = self.shards = 0
        self.unseeded: list[tuple[object, str]] = []
        self._prefix = self._path = prefix
        self._places = 0
        # By id. Holding the reader keeps another from getting that id.
        self._ended: dict[int, tuple[object, int]] = {}

    @property
    def counts(self) -> bool:
        """Whether a later round differs from the first."""
        return self.fresh and self.generators is not None

    @contextmanager
    def one(self, reader: object) -> Iterator[Round]:
        """A round of `reader`, which ends with the block."""
        if not self.counts:
            yield ()
            return
        number = self._next(reader)
        self._note(reader, number)
        try:
            yield (*self._prefix, number) if number or self._prefix else ()
        finally:
            self._end(reader, number)

    def note_shard(self) -> None:
        """Say that the samples being read are this process's own part."""
        if self.counts:
            self._note(None, 0)

    def new_place(self) -> tuple[int, ...]:
        """Numbers that nothing else in this pass gets, and that a replay of it gets again."""
        if not self.counts:
            return ()
        self._places += 1
        return (*self._path, self._places)

    @contextmanager
    def branch(self) -> Iterator["Branch"]:
        """Rounds that go on from these on their own, and count here after the block."""
        branch = Branch(self)
        try:
            yield branch
        finally:
            for reader, number in branch.delivered.values():
                self._end(reader, number)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Count here what is started inside the block."""
        token = _ROUNDS.set(self)
        try:
            yield
        finally:
            _ROUNDS.reset(token)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with these rounds entered, which is quicker than a block."""
        token = _ROUNDS.set(self)
        try:
            return function(*args)
        finally:
            _ROUNDS.reset(token)

    def reading(self, items: Iterator[T]) -> Iterator[T]:
        """`items`, counting here what they start but not what their consumer does."""
        while True:
            token = _ROUNDS.set(self)
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                _ROUNDS.reset(token)
            yield item

    def _next(self, reader: object) -> int:
        return self._ended.get(id(reader), (None, 0))[1]

    def _note(self, reader: object, number: int) -> None:
        if reader is None:
            self.shards += 1
        else:
            self.starts += 1

    def _end(self, reader: object, number: int) -> None:
        self._ended[id(reader)] = reader, max(self._next(reader), number + 1)


class Branch(Rounds):
    """The rounds of one stream, which may be read ahead on a thread.

    Only what was started for the items that its consumer took counts afterwards.

    Attributes:
        position: That of the item being read. A thread that reads ahead keeps it up to date.
        delivered: The latest round of each reader that counts afterwards, by the reader's id.
    """

    def __init__(self, parent: Rounds) -> None:
        super().__init__(parent.generators, fresh=parent.fresh, prefix=parent._prefix)
        self.position = 0
        self.delivered: dict[int, tuple[object, int]] = {}
        self._parent, self.unseeded = parent, parent.unseeded
        self._path, self._ended = parent.new_place(), dict(parent._ended)
        self._started: deque[tuple[int, object, int]] = deque()

    def delivering(self, items: Iterator[T]) -> Iterator[T]:
        """The stream's items, for its consumer."""
        started = self._started
        for position, item in enumerate(items):
            while started and started[0][0] <= position:
                self._deliver()
            yield item
        while started:
            self._deliver()

    def _deliver(self) -> None:
        _, reader, number = self._started.popleft()
        self._parent._note(reader, number)
        if reader is not None:
            latest = max(number, self.delivered.get(id(reader), (None, 0))[1])
            self.delivered[id(reader)] = reader, latest

    def _note(self, reader: object, number: int) -> None:
        super()._note(reader, number)
        self._started.append((self.position, reader, number))


OUTSIDE = Rounds(None)
_ROUNDS = ContextVar("oarlock_rounds", default=OUTSIDE)


def current_rounds() -> Rounds:
    """Those of the pass being read."""
    return _ROUNDS.get()
