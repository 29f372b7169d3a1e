"""Where a run stands in its data, and finding that place again."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from itertools import chain, islice
from typing import Any

import numpy as np

from oarlock.base.errors import CheckpointError
from oarlock.base.passes import reading_pass
from oarlock.readers.protocol import reading
from oarlock.topology.packing import Packed, SparseRows
from oarlock.trainer.feeder import Fed, Feeder
from oarlock.trainer.reports import Report, Tally

Source = Callable[[], Iterable[Any]]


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
        fingerprint: The reader's own, if it has one.
        random_at_start, random_now: The global generators' states when the reader was called, and
            when the checkpoint was taken.
    """

    checksum: int = 0
    first: int = 0
    last: int = 0
    last_start: int = 0
    last_end: int = 0
    fingerprint: str | None = None
    random_at_start: Any = None
    random_now: Any = None

    def add(self, fed: Fed) -> None:
        """Count one more batch."""
        self.last = _checksum(fed)
        self.first = self.first if self.last_end else self.last
        self.checksum = zlib.crc32(self.last.to_bytes(4), self.checksum)
        self.last_start, self.last_end = self.last_end, fed.end


@dataclass
class Position:
    """One pass, as far as it has been trained on.

    Attributes:
        reader_pass: What `current_pass()` gives its readers.
        trace: Kept only for checkpoints, since it costs a checksum of every batch.
        origin: The checkpoint that this is from, if the data must be the same as then.
    """

    pass_id: int
    reader_pass: int
    tally: Tally
    batches: int = 0
    phase: Phase = Phase.TRAINING
    trace: Trace | None = None
    origin: str | None = None

    def count(self, fed: Fed, report: Report) -> None:
        """Move on by one batch."""
        self.batches += 1
        self.tally.add(report, fed.size)
        if self.trace:
            self.trace.add(fed)

    def check_data(self, reader: Source, feeder: Feeder) -> None:
        """For a pass that will not be trained on: see that the reader still gives its batches."""
        if self.origin:
            with pass_batches(self, reader, feeder):
                pass
        if self.trace:
            set_random_state(self.trace.random_now)


@contextmanager
def pass_batches(position: Position, reader: Source, feeder: Feeder) -> Iterator[Iterator[Fed]]:
    """The batches of a pass from `position` on. Those before it are skipped and checked."""
    trace, source = position.trace, f"pass {position.pass_id} of the training data"
    start, skip, seen = reader, position.batches, Trace()
    with reading_pass(position.reader_pass):
        if trace and not skip:
            if trace.random_now:
                set_random_state(trace.random_at_start or trace.random_now)
            trace.random_at_start, trace.fingerprint = random_state(), _fingerprint(reader)
        elif trace:
            set_random_state(trace.random_at_start)
            _expect(
                position, trace.fingerprint in (None, _fingerprint(reader) or trace.fingerprint)
            )
        seek = getattr(reader, "starting_at", None) if skip > 1 else None
        offset = trace.last_start if trace and seek else 0
        if trace and seek:
            with reading(reader, "train_data_reader") as items:
                _expect(position, _checksum(next(feeder.batches(items, source))) == trace.first)
            # The last batch is read again, both to check it and because it sets the next's shape.
            start, skip = lambda: seek(offset), 1
        with reading(start, "train_data_reader") as items:
            batches = feeder.batches(items, source, offset)
            if trace and skip:
                for fed in islice(batches, skip):
                    seen.add(fed)
                _expect(
                    position, seen.last == trace.last if seek else seen.checksum == trace.checksum
                )
                if position.phase is not Phase.TRAINING:
                    _expect(position, next(batches, None) is None)
                    batches = chain()
                # A reader that draws global random numbers has now put them where they belong.
                if position.phase is not Phase.TRAINING or _same(
                    random_state(), trace.random_at_start
                ):
                    set_random_state(trace.random_now)
            yield batches


def random_state() -> Any:
    """The states of Python's and NumPy's global generators, which plain readers shuffle with."""
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def set_random_state(state: Any) -> None:
    """The inverse of `random_state`."""
    random.setstate(state["python"])
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)


def _fingerprint(reader: Source) -> str | None:
    return str(reader.fingerprint()) if hasattr(reader, "fingerprint") else None


def _expect(position: Position, same: bool) -> None:
    if position.origin and not same:
        raise CheckpointError(
            f"The data of pass {position.pass_id} differs from what {position.origin} was trained "
            f"on in that pass's first {position.batches} batch(es). A reader must give the same "
            "samples for the same pass, so seed its randomness with readers.current_pass(). For a "
            "new run use another folder; to go on regardless, pass Checkpoints(folder, "
            "check_data=False)."
        )


def _checksum(fed: Fed) -> int:
    """Of the real values alone, so that it does not depend on how a version pads them."""
    checksum = 0
    for array in chain.from_iterable(map(_real_values, fed.arrays)):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _real_values(field: Any) -> Iterator[Any]:
    data, count = (field.data, len(field)) if isinstance(field, Packed) else (field, None)
    for level in field.levels if isinstance(field, Packed) else ():
        yield level.lengths[:count]
        count = level.lengths.sum()
    if isinstance(data, SparseRows):
        real = data.columns < data.width
        yield from (data.rows[real], data.columns[real], data.values[real])
    else:
        yield data[:count]
