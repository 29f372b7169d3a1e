"""Reading batches before their turn."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from oarlock.trainer.data.cursor import Cursor
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.runtime.signals import Interrupted, SignalGuard


class ReadAhead:
    """The batches that have been read and not yet trained on.

    Attributes:
        fault: The error that ended the reading. It waits until the batches before it are done.
    """

    def __init__(
        self, batches: Iterator[HostBatch], guard: SignalGuard, cursor: Cursor | None = None
    ) -> None:
        self.upcoming: deque[HostBatch] = deque()
        self.fault: Exception | None = None
        self._batches = batches
        self._guard = guard
        self._cursor = cursor

    def fill(self, count: int) -> None:
        """Read until there are `count`, or a stop is requested."""
        if count > len(self.upcoming):
            try:
                with self._guard.waiting():
                    self.upcoming.extend(islice(self._batches, count - len(self.upcoming)))
            except Interrupted:
                pass
            except Exception as error:
                self.fault = error
