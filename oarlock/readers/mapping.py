"""Decorators that apply a function to every sample."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from oarlock.base.checks import flag, whole_number
from oarlock.readers.arguments import as_readers, check_function
from oarlock.readers.prefetch import map_ahead
from oarlock.readers.protocol import Batch, Reader, ReaderLike, as_reader, reading
from oarlock.readers.snapshots import snapshot

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 1024


def map_readers(func: Callable[..., U], *readers: ReaderLike[Any]) -> Reader[U]:
    """Call `func` with one sample from each reader, until the shortest ends.

    It gets copies, which it may edit in place and return.
    """
    check_function("func", func, len(readers) or 1, "map_readers(func, *readers)")
    sources = as_readers(readers, "map_readers")

    def mapped() -> Iterator[U]:
        with ExitStack() as stack:
            streams = [map(snapshot, stack.enter_context(reading(each))) for each in sources]
            # The built-in map would take a StopIteration from `func` for the end of the pass.
            for samples in zip(*streams, strict=False):
                yield _keep_batch(samples[0], func(*samples))

    return mapped


def xmap_readers(
    mapper: Callable[[T], U],
    reader: ReaderLike[T],
    process_num: int = 4,
    buffer_size: int = 64,
    order: bool = True,
) -> Reader[U]:
    """Like `map_readers`, on `process_num` threads that work up to `buffer_size` samples ahead.

    Without `order`, results come as they are finished, so a run cannot be repeated exactly.
    """
    check_function("mapper", mapper, 1, "xmap_readers(mapper, reader)")
    source = as_reader(reader)
    threads = whole_number("process_num", process_num, most=_MOST_THREADS)
    ahead = max(whole_number("buffer_size", buffer_size), threads)
    order = flag("order", order)

    def apply(sample: T) -> Any:
        return _keep_batch(sample, mapper(sample))

    def mapped() -> Iterator[U]:
        return map_ahead(apply, source, threads, ahead, order)

    return mapped


def _keep_batch(given: object, result: Any) -> Any:
    """A list of samples that was made from a batch is still a batch."""
    if (
        isinstance(given, Batch)
        and type(result) is list
        and all(isinstance(sample, dict | tuple) for sample in result)
    ):
        return Batch(result)
    return result
