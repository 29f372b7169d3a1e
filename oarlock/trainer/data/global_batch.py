"""One stream of batches for all processes, whether each reads all samples or only its own."""

import marshal
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, groupby, islice, starmap
from typing import Any, NamedTuple

import numpy as np

from oarlock.base.errors import DataError
from oarlock.base.ranks import world_size
from oarlock.distributed.dealing import Dealer, Dealt, row_sums
from oarlock.distributed.errors import PeerError
from oarlock.distributed.processes import WORLD, blamed
from oarlock.readers.protocol import Batch, ReadyBatches
from oarlock.readers.splits import PARTLY_SHARDED, UNWATCHED, current_split, miscount
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.fields import SparseField, Unfit
from oarlock.trainer.data.feeder import Feeder, HostBatch
from oarlock.trainer.runtime.signals import Interrupted, SignalGuard

Group = tuple[list[Any], int, int]
Read = Callable[[], tuple[Any, bytes]]


class _Round(NamedTuple):
    """One group from each process: their sizes and what each has sent, and this one's own."""

    counts: list[int]
    payloads: Sequence[bytes]
    group: Any
    arrays: list[Any]


# In later versions, the bytes of a value depend on what else refers to it.
_MARSHAL_VERSION = 2

_DIFFERENT = (
    "the processes read different batches, so all use those of process 0. Give shuffling and "
    "augmentation a seed. If each process reads its own part of the data, wrap the reader in "
    "readers.shard(reader, presplit=True)."
)
_UNSEEN = (
    "the processes read different batches, and a readers.shard was read where the trainer cannot "
    "see it, as on a thread of your own or into a list. Wrap what comes of that in "
    "readers.shard(reader, presplit=True). If the reader has no shard, give its shuffling a seed."
)
_REPEATED = (
    "all processes read the same samples as their own parts, which would count once for each "
    "process. Pass presplit=True only for a reader that is split already."
)


class GlobalBatchFeeder(Feeder):
    """Every process gets the same batches, the same end and, if one reader fails, an error.

    Attributes:
        alone: The feeder of this process's own samples.
        wanted: How many more batches are sure to be asked for. One exchange serves them all.
    """

    def __init__(
        self, alone: Feeder, dealers: Mapping[bool, Dealer], guard: SignalGuard | None = None
    ) -> None:
        vars(self).update(vars(alone))
        self.alone = alone
        self.wanted = 0
        self._dealers = dealers
        self._guard = guard
        self._warned = False
        # If the latest group had only this process's rows: the batch that they are part of.
        self._dealt: Dealt | None = None
        self._is_plain = all(
            each.depth == 0 and not isinstance(each, SparseField) for each in self._fields
        )

    def batches(self, items: Iterable[Any], source: str, skipped: int = 0) -> Iterator[HostBatch]:
        for batch in super().batches(items, source, skipped):
            dealt, self._dealt, self.wanted = self._dealt, None, self.wanted - 1
            yield batch._replace(arrays=dealt) if dealt else batch

    def _groups(self, items: Iterable[Any], source: str) -> Iterator[HostBatch]:
        own = iter(items)
        first: list[Any] = []
        size = None if isinstance(items, ReadyBatches) else self.batch_size

        def begin() -> tuple[bool, bytes]:
            first.extend(islice(own, 1))
            return size is None or any(type(each) is Batch for each in first), b""

        # Whether the reader is a shard shows once it has been asked for an item.
        is_split, in_batches, _ = next(self._read(source, begin, 1))
        joined_size = None if any(in_batches) else size
        own_size = -(-joined_size // world_size()) if is_split and joined_size else size
        feeder = self.alone.in_lists(own_size)
        groups = (batch[:3] for batch in feeder._groups(chain(first, own), source))
        shared = (
            self._joined(groups, source, joined_size) if is_split else self._same(groups, source)
        )
        yield from starmap(HostBatch, shared)

    def _same(self, groups: Iterator[Group], source: str) -> Iterator[Group]:
        """The root's batches, which are sent only to processes that have read others."""
        own: deque[Any] = deque()

        def read() -> tuple[Any, bytes]:
            if (group := next(groups, None)) and self._is_plain:
                group = self._stacked(group, source), *group[1:]
            own.append(group)
            return group and [*map(_checksum, group[0]), group[2]], b""

        def encoded(group: Any) -> bytes:
            return marshal.dumps(group and _group_of(self._samples(group), group[2]))

        while True:
            for is_split, sums, _ in self._read(source, read, max(self.wanted, 1)):
                group = own.popleft() if own else None
                if is_split:
                    raise DataError(f"In {source}, {PARTLY_SHARDED}")
                if any(each != sums[0] for each in sums):
                    if any(WORLD.all_gather(source, UNWATCHED.seen)):
                        raise DataError(f"In {source}, {_UNSEEN}")
                    self._warn(source, _DIFFERENT)
                    group = marshal.loads(WORLD.broadcast(source, partial(encoded, group)))
                if group is None:
                    return
                yield group

    def _joined(self, groups: Iterator[Group], source: str, size: int | None) -> Iterator[Group]:
        """The shards' items from each process in turn, which is their order before `shard`.

        Those are samples, which make batches of `size`, or with no size they are batches.
        """
        dealer, read = self._dealers[size is not None], 0
        own: deque[tuple[Any, list[Any]]] = deque()
        pending: list[Any] = []

        def next_group() -> tuple[int | None, bytes]:
            if (group := next(groups, None)) is None:
                return None, b""
            arrays = self._stacked(group, source) if self._is_plain else []
            own.append((group, arrays))
            return group[1], row_sums(arrays) if arrays else marshal.dumps(self._samples(group))

        while True:
            # No more is read than one round at a time would, so a resume reads the same.
            needed = max(self.wanted, 1) * (size or 1) - len(pending)
            most = -(-(size or 1) // world_size()) * world_size()
            rounds, failure = self._rounds(source, next_group, -(-needed // most), own)
            for counts, run in groupby(rounds, lambda each: each.counts):
                alike = list(run)
                if not any(counts):
                    if pending:
                        yield _group_of(pending, read + len(pending))
                    return
                is_whole = not pending and size in (None, sum(counts))
                if self._is_plain and is_whole and dealer.suits(counts):
                    sums = [each.payloads for each in alike]
                    for dealt in dealer.deal([each.arrays for each in alike], sums):
                        self._dealt, read = dealt, read + (size or 1)
                        yield alike[0].arrays, size or counts[0], read
                    continue
                for parts in self._gathered(source, alike):
                    if size is None:
                        yield from (_group_of(it, read + at) for at, it in enumerate(parts, 1))
                        read += len(parts)
                        continue
                    pending += [it[at] for at in range(max(counts)) for it in parts if at < len(it)]
                    while len(pending) >= size:
                        read += size
                        yield _group_of(pending[:size], read)
                        del pending[:size]
            if failure:
                raise failure

    def _rounds(
        self, source: str, read: Read, count: int, own: deque[tuple[Any, list[Any]]]
    ) -> tuple[list[_Round], BaseException | None]:
        """Those that all have read, and what has kept them from more. `read` adds to `own`."""
        rounds = []
        try:
            for _, counts, payloads in self._read(source, read, count):
                group, arrays = own.popleft() if own else (None, [])
                if (
                    current_split().presplit
                    and len(set(payloads)) == 1
                    and group
                    and len(set(map(_checksum, self._samples(group)))) > 1
                ):
                    raise DataError(f"In {source}, {_REPEATED}")
                rounds.append(_Round([each or 0 for each in counts], payloads, group, arrays))
        except (Exception, Interrupted) as failure:
            return rounds, failure
        return rounds, None

    def _gathered(self, source: str, rounds: Sequence[_Round]) -> Iterator[list[Any]]:
        """For each round, the samples of each process that has any."""
        if self._is_plain:
            own = [each.group and self._samples(each.group) for each in rounds]
            _, payloads = WORLD.all_gather_bytes(source, None, marshal.dumps(own))
            parts: Iterable[Any] = zip(*map(marshal.loads, payloads), strict=True)
        else:
            parts = ([marshal.loads(it) for it in each.payloads if it] for each in rounds)
        return (list(filter(None, each)) for each in parts)

    def _read(
        self, source: str, read: Read, count: int
    ) -> Iterator[tuple[bool, Sequence[Any], Sequence[bytes]]]:
        """Whether the reader is a shard, and what `read` gives in each process, so many times.

        A process stops once that is None. An error comes after what all had read by then.
        """
        guard, split = self._guard, current_split()
        results: list[tuple[Any, bytes]] = []
        error = None
        try:
            with suppress(Interrupted), guard.reading() if guard else nullcontext():
                while len(results) < count:
                    is_over = results and results[-1][0] is None
                    results.append(results[-1] if is_over else read())
        except Exception as caught:
            error = caught
        note = [error and blamed(error), split.seen, split.report()]
        heard, payloads = WORLD.all_gather_bytes(source, note, marshal.dumps(results))
        failures, seen, reports = zip(*heard, strict=True)
        if problem := miscount(reports):
            raise DataError(f"In {source}, {problem}")
        all_results = list(map(marshal.loads, payloads))
        for each in zip(*all_results, strict=False):
            values, data = zip(*each, strict=True)
            yield any(seen), values, data
        if guard and min(map(len, all_results)) < count:
            guard.check_if_waiting()
        if error or any(failures):
            raise error or PeerError(next(filter(None, failures)))

    def _stacked(self, group: Group, source: str) -> list[Any]:
        try:
            return stack_fields(self._fields, group[0], short=False)
        except Unfit as problem:
            field, where = self._names.index(problem.field), f"{source}, up to item {group[2]}"
            raise self._unfit(field, problem.row, f"the batch of {where}", problem) from None

    def _samples(self, group: Group) -> list[Any]:
        """A tuple of plain values for each sample."""
        columns = [
            field.unstack(column) if isinstance(column, np.ndarray) else column
            for field, column in zip(self._fields, group[0], strict=True)
        ]
        return list(zip(*columns, strict=True))

    def _warn(self, source: str, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"In {source}, {problem}", stacklevel=1)


def _group_of(samples: Sequence[Any], read: int) -> Group:
    return [list(column) for column in zip(*samples, strict=True)], len(samples), read


def _checksum(column: Any) -> int:
    if isinstance(column, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data)
    return zlib.crc32(marshal.dumps(column, _MARSHAL_VERSION))
