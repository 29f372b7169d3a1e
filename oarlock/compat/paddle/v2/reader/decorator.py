"""Those of `oarlock.readers`, but where Paddle's differ."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

from oarlock import readers
from oarlock.base.checks import whole_number
from oarlock.readers import ComposeNotAligned, Reader, chain, compose, firstn, map_readers
from oarlock.readers.protocol import ReaderLike, as_reader

__all__ = [
    "ComposeNotAligned",
    "buffered",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "shuffle",
    "xmap_readers",
]

# It stands for Paddle's size 0, a queue with no bound.
_LONG_QUEUE = 1 << 16


def shuffle(reader: ReaderLike[Any], buf_size: int) -> Reader[Any]:
    """Shuffle each run of `buf_size` samples, by Python's `random`, which `random.seed` fixes."""
    source, size = as_reader(reader), whole_number("buf_size", buf_size, least=0) or 1

    def shuffled() -> Iterator[Any]:
        samples = iter(source())
        while block := list(islice(samples, size)):
            random.shuffle(block)
            yield from block

    return shuffled


def buffered(reader: ReaderLike[Any], size: int) -> Reader[Any]:
    """Read up to `size` samples ahead, in a thread."""
    return readers.buffered(reader, size or _LONG_QUEUE)


def xmap_readers(
    mapper: Any, reader: ReaderLike[Any], process_num: int, buffer_size: int, order: bool = False
) -> Reader[Any]:
    """`mapper` of each sample, in `process_num` threads. Only `order` keeps the samples' order."""
    return readers.xmap_readers(mapper, reader, process_num, buffer_size or _LONG_QUEUE, order)
