"""What the trainer learns of `shard` while it reads, so that every sample counts once."""

import os
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from oarlock.base.rounds import current_rounds

T = TypeVar("T")

# An endless reader may start any number of shards, and each report must stay short.
MOST_NOTED = 16
_STRAYS_COMPARED = 8

PARTLY_SHARDED = (
    "only some samples come through readers.shard. It must cover the whole reader, or the others "
    "would count once for each process."
)


@dataclass
class Split:
    """That of one pass, through whatever readers wrap its shards.

    Attributes:
        started, presplit: How many shards have been started, and how many of those pass all on.
        heads: For each reader that was dealt out, a checksum of its first items, or None until
            they have been read.
        tails: For those that have ended, a checksum of their later items, by that of their head.
        strays: Checksums of items that the user's readers gave beside those of their shards.
    """

    started: int = 0
    presplit: int = 0
    heads: list[int | None] = field(default_factory=list)
    tails: dict[int, int] = field(default_factory=dict)
    strays: set[int] = field(default_factory=set)

    @property
    def seen(self) -> bool:
        """Whether the samples are this process's own part."""
        return self.started > 0

    def report(self) -> list[Any]:
        """As plain JSON, for `miscount`."""
        heads = list(self.heads)
        head = None if None in heads else [len(heads), sum(filter(None, heads))]
        return [head, list(self.tails.copy().items()), list(self.strays.copy())]


UNWATCHED = Split()
"""Counts the shards that no trainer sees, such as one on a thread of the user's."""

_SPLIT: ContextVar[Split] = ContextVar("oarlock_split", default=UNWATCHED)


class _OnThisThread(threading.local):
    """How many shards it has started and ended, and how many items they have given."""

    started = ended = given = 0


ON_THIS_THREAD = _OnThisThread()


def current_split() -> Split:
    """That of the pass being read."""
    return _SPLIT.get()


@contextmanager
def new_split() -> Iterator[Split]:
    """Make `current_split()` give a fresh one inside the block."""
    token = _SPLIT.set(split := Split())
    try:
        yield split
    finally:
        _SPLIT.reset(token)


def note_shard(*, presplit: bool) -> Split:
    """Say that the samples being read are this process's own part. Gives the pass's split."""
    split = current_split()
    split.started += 1
    split.presplit += presplit
    current_rounds().note_shard()
    return split


def shards_started() -> int:
    """It rises between starting a reader and getting its first item if that reader has a shard."""
    rounds = current_rounds()
    return rounds.shards if rounds.counts else current_split().started


def miscount(reports: Sequence[Any]) -> str | None:
    """What the reports of all processes show to be wrong."""
    heads, tails, strays = zip(*reports, strict=True)
    known = [{tuple(each) for each in heads if each}, {tuple(it) for each in tails for it in each}]
    if any(len(dict(pairs)) < len(pairs) for pairs in known):
        return (
            "the reader given to readers.shard differs between processes, so samples would be "
            "missed and repeated. Give its shuffling a seed, or shuffle and augment after shard. "
            "If each process has its own data, pass presplit=True."
        )
    return PARTLY_SHARDED if set(strays[0]).intersection(*strays) else None


def noting_strays(items: Iterator[T]) -> Iterator[T]:
    """The items of a user's reader. Of those that no shard of its own gave, the first are noted.

    If they turn out to be the same in all processes, they were not made of a shard's either.
    """
    here, split, strays, is_beside = ON_THIS_THREAD, current_split(), list[int](), False
    has_shard, running = False, 0

    def note() -> None:
        # A reader may well put one and the same sample between those of its shard.
        is_telling = any(strays) and (is_beside or len(set(strays)) > 1)
        if has_shard and is_telling and len(split.strays) < MOST_NOTED:
            split.strays.add(checksum(strays))

    while not (has_shard and len(strays) == _STRAYS_COMPARED):
        started, ended, given = here.started, here.ended, here.given
        try:
            item = next(items)
        except StopIteration:
            has_shard = has_shard or here.started > started
            note()
            return
        has_shard = has_shard or here.started > started
        running += here.started - started - (here.ended - ended)
        if here.given == given and len(strays) < _STRAYS_COMPARED:
            strays.append(checksum(item))
            is_beside = is_beside or not running
        yield item
    note()
    yield from items


def checksum(value: object, total: int = 0) -> int:
    """Of those parts of a sample that are sure to look the same in every process."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            total = checksum(each, total)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSU":
        total = zlib.crc32(value.tobytes(), total)
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # A tensor of torch or JAX. NumPy cannot read some, such as torch's on a GPU.
        with suppress(TypeError, RuntimeError):
            total = checksum(np.asarray(value), total)
    elif isinstance(value, os.PathLike):
        total = checksum(os.path.basename(value), total)
    elif isinstance(value, str | bytes | Number):
        total = zlib.crc32(ascii(value).encode(), total)
    return total
