"""Decorators that pass on some samples and leave out the rest."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar, cast

from oarlock.base.checks import whole_number
from oarlock.readers.arguments import check_function
from oarlock.readers.blocks import BlockReader, Blocks, Wanted
from oarlock.readers.protocol import Reader, ReaderLike, as_reader, reading

T = TypeVar("T")


def firstn(reader: ReaderLike[T], n: int) -> Reader[T]:
    """The first `n` samples, or all if there are fewer. No further sample is asked for.

    Args:
        reader: A reader, or a list of samples.
        n: How many to take.

    Example:
        >>> from oarlock import readers
        >>> list(readers.firstn(range(100), 3)())
        [0, 1, 2]
    """
    source = as_reader(reader)
    n = whole_number("n", n, least=0)

    if isinstance(table := source, BlockReader):
        from oarlock.readers.transforms.blockwise import first_rows

        def blocks(wanted: Wanted) -> Blocks:
            return first_rows(table.rows(0).blocks(wanted), n)

        return cast(Reader[T], BlockReader(lambda _: blocks, table.origin))

    def first() -> Iterator[T]:
        with reading(source) as samples:
            yield from islice(samples, n)

    return first


def filter(predicate: Callable[[T], object] | None, reader: ReaderLike[T]) -> Reader[T]:
    """The samples for which `predicate` is true; with None, those that are true themselves."""
    keep = bool if predicate is None else predicate
    check_function("predicate", keep, 1, "filter(predicate, reader)")
    source = as_reader(reader)

    def kept() -> Iterator[T]:
        with reading(source) as samples:
            for sample in samples:
                if keep(sample):
                    yield sample

    return kept
