"""One stream of batches for all processes, whether each reads all samples or only its own."""

import marshal
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, islice, starmap
from typing import Any

import numpy as np

from oarlock.base.errors import DataError
from oarlock.base.ranks import world_size
from oarlock.distributed.dealing import Dealer, Dealt, row_sums
from oarlock.distributed.errors import PeerError
from oarlock.distributed.processes import WORLD, blamed
from oarlock.readers.protocol import Batch, ReadyBatches
from oarlock.readers.transforms.sharding import current_split
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.fields import SparseField
from oarlock.trainer.data.feeder import Feeder, HostBatch
from oarlock.trainer.runtime.signals import Interrupted, SignalGuard

Group = tuple[list[Any], int, int]

# In later versions, the bytes of a value depend on what else refers to it.
_MARSHAL_VERSION = 2

_DIFFERENT = (
    "the processes read different batches, so all use those of process 0. Give shuffling and "
    "augmentation a seed. If each process reads its own part of the data, wrap the reader in "
    "readers.shard(reader, presplit=True)."
)
_REPEATED = (
    "all processes read the same samples as their own parts, so those count once for each process. "
    "Let readers.shard cover the whole reader, and pass presplit only if that is split already."
)


class GlobalBatchFeeder(Feeder):
    """Every process gets the same batches, the same end and, if one reader fails, an error.

    Attributes:
        alone: The feeder of this process's own samples.
    """

    def __init__(
        self, alone: Feeder, dealers: Mapping[bool, Dealer], guard: SignalGuard | None = None
    ) -> None:
        vars(self).update(vars(alone))
        self.alone = alone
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
            dealt, self._dealt = self._dealt, None
            yield batch._replace(arrays=dealt) if dealt else batch

    def _groups(self, items: Iterable[Any], source: str) -> Iterator[HostBatch]:
        own = iter(items)
        first: list[Any] = []
        size = None if isinstance(items, ReadyBatches) else self.batch_size

        def begin() -> tuple[bool, bytes]:
            first.extend(islice(own, 1))
            return size is None or any(type(each) is Batch for each in first), b""

        # Whether the reader is a shard shows once it has been asked for an item.
        is_split, in_batches, _ = self._read(source, begin)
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
        group: Any = None

        def read() -> tuple[Any, bytes]:
            nonlocal group
            group = next(groups, None)
            return group and [*map(_checksum, group[0]), group[2]], b""

        def encoded() -> bytes:
            return marshal.dumps(group and _group_of(self._samples(group), group[2]))

        while True:
            is_split, sums, _ = self._read(source, read)
            if is_split:
                raise DataError(
                    f"In {source}, only some samples come through readers.shard. It must cover "
                    "the whole reader, or the others would count once for each process."
                )
            if any(each != sums[0] for each in sums):
                self._warn(source, _DIFFERENT)
                group = marshal.loads(WORLD.broadcast(source, encoded))
            if group is None:
                return
            yield group

    def _joined(self, groups: Iterator[Group], source: str, size: int | None) -> Iterator[Group]:
        """The shards' items from each process in turn, which is their order before `shard`.

        Those are samples, which make batches of `size`, or with no size they are batches.
        """
        dealer, read = self._dealers[size is not None], 0
        group: Any = None
        arrays: list[Any] = []
        pending: list[Any] = []

        def next_group() -> tuple[int, bytes]:
            nonlocal group, arrays
            if (group := next(groups, None)) is None:
                return 0, b""
            if not self._is_plain:
                return group[1], marshal.dumps(self._samples(group))
            arrays = stack_fields(self._fields, group[0], short=False)
            return group[1], row_sums(arrays)

        while True:
            _, counts, payloads = self._read(source, next_group)
            if not any(counts):
                break
            if len(set(payloads)) == 1 and len(set(map(_checksum, self._samples(group)))) > 1:
                self._warn(source, _REPEATED)
            is_whole = not pending and size in (None, sum(counts))
            if self._is_plain and is_whole and dealer.suits(counts):
                for dealt in dealer.deal(arrays, payloads):
                    self._dealt, read = dealt, read + (size or 1)
                    yield arrays, size or counts[0], read
                continue
            if self._is_plain:
                own = marshal.dumps(group and self._samples(group))
                _, payloads = WORLD.all_gather_bytes(source, None, own)
            parts = [
                marshal.loads(each) for each, count in zip(payloads, counts, strict=True) if count
            ]
            if size is None:
                yield from (_group_of(part, read + at) for at, part in enumerate(parts, 1))
                read += len(parts)
                continue
            pending += [part[at] for at in range(max(counts)) for part in parts if at < len(part)]
            while len(pending) >= size:
                read += size
                yield _group_of(pending[:size], read)
                del pending[:size]
        if pending:
            yield _group_of(pending, read + len(pending))

    def _read(
        self, source: str, read: Callable[[], tuple[Any, bytes]]
    ) -> tuple[bool, Sequence[Any], list[bytes]]:
        """Whether the reader is a shard, and what `read` gives in each process."""
        guard, split = self._guard, current_split()
        value, payload, error = None, b"", None
        try:
            with suppress(Interrupted), guard.reading() if guard else nullcontext():
                value, payload = read()
        except Exception as caught:
            error = caught
        own = list(split.heads)
        head = None if None in own else [len(own), sum(filter(None, own))]
        heard, payloads = WORLD.all_gather_bytes(
            source, [error and blamed(error), split.seen, head, value], payload
        )
        failures, seen, heads, values = zip(*heard, strict=True)
        if guard:
            guard.check_if_waiting()
        if error or any(failures):
            raise error or PeerError(next(filter(None, failures)))
        _check_heads(heads, source)
        return any(seen), values, payloads

    def _samples(self, group: Group) -> list[Any]:
        """A tuple of plain values for each sample."""
        columns = [
            list(map(field.take, column)) if isinstance(column, np.ndarray) else column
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


def _check_heads(heads: Sequence[Any], source: str) -> None:
    """Each is how many readers `shard` has dealt out, and a sum over their first items."""
    known = {tuple(each) for each in heads if each}
    if len({count for count, _ in known}) < len(known):
        raise DataError(
            f"In {source}, the reader given to readers.shard differs between processes, so samples "
            "would be missed and repeated. Give its shuffling a seed, or shuffle and augment "
            "after shard. If each process has its own data, pass presplit=True."
        )
