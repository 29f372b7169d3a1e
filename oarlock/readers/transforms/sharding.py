"""Giving each process its own part of a reader's samples."""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from numbers import Number
from typing import TypeVar

import numpy as np

from oarlock.base.checks import flag
from oarlock.base.ranks import rank, world_size
from oarlock.base.rounds import current_rounds
from oarlock.readers.protocol import Reader, ReaderLike, as_reader, reading

T = TypeVar("T")

# Enough to tell two orders apart, and few enough to cost nothing.
_ITEMS_COMPARED = 32


@dataclass
class Split:
    """What the trainer learns of `shard` during a pass, through whatever readers wrap it.

    Attributes:
        seen: The samples are this process's own part.
        heads: For each reader that was dealt out, a checksum of its first items, or None until
            they have been read.
    """

    seen: bool = False
    heads: list[int | None] = field(default_factory=list)


_SPLIT: ContextVar[Split | None] = ContextVar("oarlock_split", default=None)


def shard(reader: ReaderLike[T], *, presplit: bool = False) -> Reader[T]:
    """This process's part of the samples: of n processes, each takes every n-th.

    The trainer joins the parts into batches again. Put `shard` before the costly steps, such as
    on a list of files, and after nothing whose order differs between processes.

    Args:
        presplit: `reader` already gives each process other samples, so all of them are passed on.
    """
    source = as_reader(reader)
    presplit = flag("presplit", presplit)

    def own_part() -> Iterator[T]:
        split = note_shard()
        with reading(source) as samples:
            if presplit or world_size() == 1:
                yield from samples
            else:
                yield from islice(_noting_head(samples, split), rank(), None, world_size())

    return own_part


def note_shard() -> Split:
    """Say that the samples being read are this process's own part. Gives the pass's split."""
    split = current_split()
    split.seen = True
    current_rounds().note_shard()
    return split


def current_split() -> Split:
    """That of the pass being read. Outside a trainer, one that nothing looks at."""
    return _SPLIT.get() or Split()


@contextmanager
def new_split() -> Iterator[Split]:
    """Make `current_split()` give a fresh one inside the block."""
    token = _SPLIT.set(split := Split())
    try:
        yield split
    finally:
        _SPLIT.reset(token)


def _noting_head(samples: Iterator[T], split: Split) -> Iterator[T]:
    split.heads.append(None)
    total = 0
    for sample in islice(samples, _ITEMS_COMPARED):
        total = _checksum(sample, total)
        yield sample
    split.heads[split.heads.index(None)] = total
    yield from samples


def _checksum(value: object, total: int) -> int:
    """Of those parts of a sample that are sure to look the same in every process."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            total = _checksum(each, total)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSU":
        total = zlib.crc32(value.tobytes(), total)
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # A tensor of torch or JAX. NumPy cannot read some, such as torch's on a GPU.
        with suppress(TypeError, RuntimeError):
            total = _checksum(np.asarray(value), total)
    elif isinstance(value, os.PathLike):
        total = _checksum(os.path.basename(value), total)
    elif isinstance(value, str | bytes | Number):
        total = zlib.crc32(ascii(value).encode(), total)
    return total
