"""Where a run stands in its data."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np

from oarlock.distributed.arrays import narrowed
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.trainer.data.draws import Draws
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import MetricTotals, Report


class Phase(Enum):
    """Which of a pass's closing events have been sent."""

    TRAINING = "training"
    TESTED = "tested"
    ENDED = "ended"


@dataclass
class Trace:
    """What the batches of a pass have been so far, as a checkpoint stores it.

    Attributes:
        checksum: Of all of them. `first` and `last` are those of the first and the latest alone.
        last_start, last_end: How many items the reader had given before and after the latest.
        ahead: How many more had been read when the checkpoint was taken.
        fingerprint: The reader's own, if it has one.
        random_at_start, random_now: The global generators' states when the reader was called, and
            when the checkpoint was taken.
        warm: A torch loader had its workers already, and so drew no seed for them.
        exhausted: Reading ahead had come to the end of the pass.
        bookmark: The loader's own state before the latest batch for which it was taken, and the
            number of batches, the number of items and the checksum up to there.
        fresh_rounds: False if the pass was begun by a version whose rounds all drew alike. It is
            then finished in that way.
        starts: How many random readers had been started.
        untested: After the first of the pass's tests, the names of the readers still to come.
        draws: The fields of the pass's `Draws`. None if a version without those began it.
    """

    checksum: int = 0
    first: int = 0
    last: int = 0
    last_start: int = 0
    last_end: int = 0
    ahead: int = 0
    fingerprint: str | None = None
    random_at_start: Any = None
    random_now: Any = None
    warm: bool = False
    exhausted: bool = False
    bookmark: Any = None
    fresh_rounds: bool = False
    starts: int = 0
    untested: tuple[str | None, ...] = ()
    draws: Any = None

    def add(self, batch: HostBatch) -> None:
        """Count one more batch."""
        self.last = checksum(batch)
        self.first = self.first if self.last_end else self.last
        self.checksum = zlib.crc32(self.last.to_bytes(4), self.checksum)
        self.last_start, self.last_end = self.last_end, batch.end


@dataclass
class Cursor:
    """One pass, as far as it has been trained on.

    Attributes:
        reader_pass: What `current_pass()` gives its readers.
        begun: The next batch's BeginIteration has been sent.
        trace: Kept only for checkpoints, since it costs a checksum of every batch.
        origin: The checkpoint that this is from, if the data must be the same as then.
        regrouped: That checkpoint is from another number of processes, whose shards may mix
            differently.
        bookmarks: The loader's state before batches that have been read ahead, by their ends.
        generators: The loader's own torch generators.
        draws: Kept along with `trace`.
    """

    pass_id: int
    reader_pass: int
    totals: MetricTotals
    batches: int = 0
    phase: Phase = Phase.TRAINING
    begun: bool = False
    trace: Trace | None = None
    origin: str | None = None
    regrouped: bool = False
    bookmarks: dict[int, Any] = field(default_factory=dict)
    generators: list[Any] = field(default_factory=list)
    draws: Draws | None = None

    def count(self, batch: HostBatch, report: Report) -> None:
        """Move on by one batch."""
        if (trace := self.trace) and batch.end in self.bookmarks:
            state = self.bookmarks.pop(batch.end)
            trace.bookmark = state, self.batches, trace.last_end, trace.checksum
        self.batches += 1
        self.begun = False
        self.totals.add(report, batch.size)
        if trace:
            trace.add(batch)

    def awaits_test(self, name: str | None) -> bool:
        """Whether the test reader of this name has yet to be measured after this pass."""
        return self.phase is Phase.TRAINING or bool(self.trace and name in self.trace.untested)

    def count_test(self, untested: Sequence[str | None]) -> None:
        """Move on by one test."""
        self.phase = Phase.TESTED
        if self.trace:
            self.trace.untested = tuple(untested)


def checksum(batch: HostBatch) -> int:
    """Of the real values alone, so that it does not depend on how a version pads them."""
    # Of a batch that is dealt out among processes, none holds all the values.
    if (known := getattr(batch.arrays, "checksum", None)) is not None:
        return int(known)
    total = 0
    for array in chain.from_iterable(map(_real_values, batch.arrays)):
        total = zlib.crc32(narrowed(array).view(np.uint8).data, total)
    return total


def _real_values(column: Any) -> Iterator[Any]:
    data, count = (column.data, len(column)) if isinstance(column, Packed) else (column, None)
    for level in column.levels if isinstance(column, Packed) else ():
        yield level.lengths[:count]
        count = level.lengths.sum()
    if isinstance(data, SparseRows):
        real = data.columns < data.width
        yield from (data.rows[real], data.columns[real], data.values[real])
    else:
        yield data[:count]
