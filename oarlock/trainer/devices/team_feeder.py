"""One stream of batches for all processes, whether each reads all samples or only its own."""

import copy
import marshal
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from oarlock.base.errors import DataError
from oarlock.base.ranks import world_size
from oarlock.distributed.agreement import TEAM, blamed
from oarlock.distributed.errors import PeerError
from oarlock.readers.protocol import Batch, ReadyBatches
from oarlock.readers.sharding import current_split
from oarlock.trainer.devices.team_guard import TeamGuard
from oarlock.trainer.feeder import Feeder
from oarlock.trainer.interrupts import Interrupted

Group = tuple[list[Any], int, int]

# In later versions, the bytes of a value depend on what else refers to it.
_MARSHAL_VERSION = 2


class TeamFeeder(Feeder):
    """Every process gets the same batches, the same end and, if one reader fails, an error.

    Attributes:
        alone: The feeder of this process's own samples.
    """

    def __init__(self, alone: Feeder, guard: TeamGuard | None = None) -> None:
        vars(self).update(vars(alone))
        self.alone = alone
        self._guard = guard
        self._warned = False

    def _group(self, items: Iterable[Any], source: str) -> Iterator[Group]:
        own, first, size = iter(items), [], self._batch_size
        ready = size is None or isinstance(items, ReadyBatches)

        def begin() -> tuple[bool, bytes]:
            first.extend(islice(own, 1))
            return ready or any(type(each) is Batch for each in first), b""

        # Whether the reader is a shard shows once it has been asked for an item.
        is_split, in_batches, _ = self._read(source, begin)
        feeder = copy.copy(self.alone)
        feeder._batch_size = None if size is None or ready else size
        if not is_split:
            yield from self._same(feeder._group(chain(first, own), source), source)
        elif size is None or any(in_batches):
            parts = chain.from_iterable(
                self._parts(feeder._group(chain(first, own), source), source)
            )
            yield from (_group_of(part, read) for read, part in enumerate(parts, 1))
        else:
            feeder._batch_size = -(-size // world_size())
            yield from _dealt_back(
                self._parts(feeder._group(chain(first, own), source), source), size
            )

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
                self._warn(source)
                group = marshal.loads(TEAM.broadcast(source, 0, encoded))
            if group is None:
                return
            yield group

    def _parts(self, groups: Iterator[Group], source: str) -> Iterator[list[list[Any]]]:
        """Round by round, the next samples of each process that has any left."""

        def read() -> tuple[None, bytes]:
            group = next(groups, None)
            return None, b"" if group is None else marshal.dumps(self._samples(group))

        while parts := [marshal.loads(each) for each in self._read(source, read)[2] if each]:
            yield parts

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
        heads = list(split.heads)
        head = None if None in heads else [len(heads), sum(filter(None, heads))]
        heard, payloads = TEAM.trade(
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

    def _warn(self, source: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"In {source}, the processes read different batches, so all use those of process "
                "0. Give shuffling and augmentation a seed. If each process reads its own part of "
                "the data, wrap the reader in readers.shard(reader, presplit=True).",
                stacklevel=1,
            )


def _dealt_back(rounds: Iterator[list[list[Any]]], size: int) -> Iterator[Group]:
    """Batches of `size`, from each process in turn, which is the order before `shard`."""
    pending: list[Any] = []
    read = 0
    for parts in rounds:
        longest = max(map(len, parts))
        pending += [part[at] for at in range(longest) for part in parts if at < len(part)]
        while len(pending) >= size:
            read += size
            yield _group_of(pending[:size], read)
            del pending[:size]
    if pending:
        yield _group_of(pending, read + len(pending))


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
