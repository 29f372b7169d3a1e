"""Reading batches before their turn."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice

from oarlock.base.ranks import world_size
from oarlock.trainer.data.cursor import Cursor
from oarlock.trainer.data.draws import Draws
from oarlock.trainer.data.feeder import Feeder, HostBatch
from oarlock.trainer.data.generators import Watch, differing
from oarlock.trainer.data.global_batch import GlobalBatchFeeder
from oarlock.trainer.runtime.signals import Interrupted, SignalGuard


class ReadAhead:
    """The batches that have been read and not yet trained on.

    Attributes:
        fault: The error that ended the reading. It waits until the batches before it are done.
    """

    def __init__(
        self,
        batches: Iterator[HostBatch],
        guard: SignalGuard,
        cursor: Cursor | None = None,
        feeder: Feeder | None = None,
    ) -> None:
        self.upcoming: deque[HostBatch] = deque()
        self.fault: Exception | None = None
        self._batches = batches
        self._guard = guard
        self._cursor = cursor
        self._feeder = feeder
        self._states = Watch(cursor.generators if cursor else ())
        if cursor and cursor.trace:
            # A resume has read these again already.
            self.upcoming.extend(islice(batches, cursor.trace.ahead))
            if (draws := cursor.draws) and draws.cut:
                self._finish_cut_reading(cursor, draws, draws.cut[0])

    def fill(self, count: int) -> None:
        """Read until there are `count`, or a stop is requested."""
        if count <= len(self.upcoming):
            return
        if not ((cursor := self._cursor) and (draws := cursor.draws)) or draws.cut:
            self._read(count)
            return
        position, threads = cursor.batches + len(self.upcoming), threading.enumerate()
        before = self._states()
        # If a signal ended this reading, the batch's handlers would draw out of turn.
        whole = self._read(count, abandonable=not draws.takes_turns(before) or world_size() > 1)
        after = self._states()
        draws.note_threads(threads)
        draws.note(position, before, after, whole=whole)
        if not whole:
            draws.cut = cursor.batches + count, after

    def _read(self, count: int, *, abandonable: bool = True) -> bool:
        """Returns False if a signal or an error has cut it short."""
        if isinstance(self._feeder, GlobalBatchFeeder):
            self._feeder.wanted = count - len(self.upcoming)
        try:
            with self._guard.waiting() if abandonable else nullcontext():
                self.upcoming.extend(islice(self._batches, count - len(self.upcoming)))
        except Interrupted:
            return False
        except Exception as error:
            self.fault = error
            return False
        finally:
            if isinstance(self._feeder, GlobalBatchFeeder):
                self._feeder.wanted = 0
        return True

    def _finish_cut_reading(self, cursor: Cursor, draws: Draws, end: int) -> None:
        before = self._states()
        early = draws.moved_since_cut(cursor.trace.random_now) if cursor.trace else []
        draws.cut = None
        self.fill(max(end - cursor.batches, 1))
        drawn = differing(before, self._states())
        draws.require_in_turn(cursor.origin, early, drawn)
