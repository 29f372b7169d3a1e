"""Decorators that hold samples back: in a batch, in a shuffle buffer, or for good."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, count, islice
from typing import Any, TypeVar, cast

from oarlock.base.checks import flag, whole_number
from oarlock.readers.blocks import BlockReader, Blocks, RowBatches, Wanted
from oarlock.readers.draws import Draw, Draws
from oarlock.readers.protocol import Batch, Reader, ReaderLike, as_reader, reading
from oarlock.readers.seeking import derived, from_item
from oarlock.readers.splits import note_shard, shards_started
from oarlock.readers.transforms.snapshots import snapshot

T = TypeVar("T")

_DRAWS_AT_ONCE = 1024


def batch(reader: ReaderLike[T], batch_size: int, drop_last: bool = False) -> Reader[Batch[T]]:
    """Group samples into lists of `batch_size`. A short last one is kept unless `drop_last`.

    Args:
        reader: A reader, or a list of samples.
        batch_size: The samples in a batch.
        drop_last: Leave out a last batch that is short.

    Example:
        >>> from oarlock import readers
        >>> [len(batch) for batch in readers.batch(range(5), 2)()]
        [2, 2, 1]
    """
    source = as_reader(reader)
    batch_size = whole_number("batch_size", batch_size)
    drop_last = flag("drop_last", drop_last)

    def batches(first: int) -> Generator[Batch[T], None, None]:
        with reading(from_item(source, first * batch_size)) as samples:
            while len(group := Batch(map(snapshot, islice(samples, batch_size)))) == batch_size:
                yield group
        if group and not drop_last:
            yield group

    def start(first: int) -> Iterator[Batch[T]]:
        if isinstance(source, BlockReader):
            rows = source.rows(first * batch_size)
            return RowBatches(batches(first), rows, batch_size, drop_last)
        return batches(first)

    return derived(start, [source], f"batch[{batch_size}{', drop_last' * drop_last}]")


def shuffle(reader: ReaderLike[T], buf_size: int, seed: int = 0) -> Reader[T]:
    """Shuffle through a sliding buffer of `buf_size` samples; one that holds them all is uniform.

    Each pass has an order of its own, and so has each further reading within a pass, as in an
    endless loop. The orders follow from `seed`, and not from the samples.

    Args:
        reader: A reader, or a list of samples.
        buf_size: How many samples to hold in memory.
        seed: Picks the orders.

    Example:
        >>> from oarlock import readers
        >>> reader = readers.shuffle(range(5), 5, seed=1)
        >>> sorted(reader())
        [0, 1, 2, 3, 4]
        >>> list(reader()) == list(reader())
        False
    """
    source = as_reader(reader)
    buf_size = whole_number("buf_size", buf_size)
    draws = Draws(whole_number("seed", seed, least=0))

    if isinstance(table := source, BlockReader):
        from oarlock.readers.transforms.blockwise import shuffled as shuffled_blocks

        def blocks(this: AbstractContextManager[Draw], wanted: Wanted) -> Blocks:
            with this as draw:
                random = draw.generator()
                slots: Any = partial(random.integers, buf_size, size=_DRAWS_AT_ONCE)
                yield from shuffled_blocks(table.rows(0).blocks(wanted), buf_size, slots, random)

        mixed = BlockReader(lambda _: partial(blocks, draws.next_round()), table.origin)
        return cast(Reader[T], mixed)

    def one_round(this: AbstractContextManager[Draw]) -> Iterator[T]:
        with this as draw:
            random = draw.generator()
            slots = chain.from_iterable(
                random.integers(buf_size, size=_DRAWS_AT_ONCE).tolist() for _ in count()
            )
            with reading(source) as samples:
                copies = map(snapshot, samples)
                held = list(islice(copies, buf_size))
                if len(held) == buf_size:
                    for sample, slot in zip(copies, slots, strict=False):
                        leaving, held[slot] = held[slot], sample
                        yield leaving
            random.shuffle(held)
            while held:
                yield held.pop()

    def shuffled() -> Iterator[T]:
        return one_round(draws.next_round())

    return shuffled


def cache(reader: ReaderLike[T]) -> Reader[T]:
    """Keep the first complete pass in memory, and serve copies of it from then on."""
    source = as_reader(reader)
    whole: list[T] | None = None
    is_shard = False

    def cached() -> Iterator[T]:
        nonlocal whole, is_shard
        if whole is not None:
            if is_shard:
                note_shard(presplit=False)
            yield from map(snapshot, whole)
            return
        seen, before, has_shard = list[T](), shards_started(), False
        with reading(source) as samples:
            for sample in samples:
                has_shard = has_shard if seen else shards_started() > before
                seen.append(snapshot(sample))
                yield snapshot(sample)
        if whole is None:
            whole, is_shard = seen, has_shard if seen else shards_started() > before

    return cached
