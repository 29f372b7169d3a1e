"""Giving each process its own part of a reader's samples."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TypeVar

from oarlock.base.checks import flag
from oarlock.base.errors import DataError
from oarlock.base.ranks import is_forked, rank, world_size
from oarlock.readers.protocol import Reader, ReaderLike, as_reader, reading
from oarlock.readers.splits import (
    MOST_NOTED,
    ON_THIS_THREAD,
    Split,
    checksum,
    current_split,
    note_shard,
    shards_started,
)

T = TypeVar("T")

# Enough to tell two orders apart, and few enough to cost nothing.
_FIRST_COMPARED, _LATER_COMPARED_EVERY = 32, 16


def shard(reader: ReaderLike[T], *, presplit: bool = False) -> Reader[T]:
    """This process's part of the samples: of n processes, each takes every n-th.

    The trainer joins the parts into batches again. Put `shard` before the costly steps, such as
    on a list of files, and after nothing whose order differs between processes.

    Args:
        reader: A reader, or a list of samples.
        presplit: `reader` already gives each process other samples, so all of them are passed on.

    Example:
        >>> from oarlock import readers
        >>> paths = ["a.png", "b.png", "c.png"]
        >>> list(readers.shard(paths)())  # the first of two processes would get a.png and c.png
        ['a.png', 'b.png', 'c.png']
    """
    source = as_reader(reader)
    presplit = flag("presplit", presplit)

    def sharded() -> Iterator[T]:
        if world_size() > 1 and is_forked() and not current_split().presplit:
            raise DataError(
                "readers.shard is read in a worker process, where the trainer cannot see it. Wrap "
                "what the workers give in readers.shard(loader, presplit=True) too."
            )
        split, before = note_shard(presplit=presplit), shards_started()
        with reading(source) as samples:
            if world_size() == 1:
                yield from samples
            else:
                yield from _counted(samples if presplit else own_part(samples, split, before))

    return sharded


def own_part(samples: Iterator[T], split: Split, shards_before: int) -> Iterator[T]:
    """Every n-th of a reader's samples, or all of them if it has started a shard itself."""
    first = list(islice(samples, 1))
    samples = chain(first, samples)
    if shards_started() == shards_before:
        samples = islice(_compared(samples, split), rank(), None, world_size())
    yield from samples


def _counted(samples: Iterator[T]) -> Iterator[T]:
    ON_THIS_THREAD.started += 1
    try:
        for sample in samples:
            ON_THIS_THREAD.given += 1
            yield sample
    finally:
        ON_THIS_THREAD.ended += 1


def _compared(samples: Iterator[T], split: Split) -> Iterator[T]:
    split.heads.append(None)
    head = tail = count = 0
    for sample in islice(samples, _FIRST_COMPARED):
        head = checksum(sample, head)
        yield sample
    split.heads[split.heads.index(None)] = head
    for count, sample in enumerate(samples, 1):
        if not count % _LATER_COMPARED_EVERY:
            tail = checksum(sample, tail)
        yield sample
    if len(split.tails) < MOST_NOTED:
        split.tails.setdefault(head, checksum(count, tail))
