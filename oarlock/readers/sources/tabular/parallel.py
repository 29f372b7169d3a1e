"""Working on several blocks of a table at once. Arrow and NumPy release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
U = TypeVar("U")

# Cutting the text into blocks takes one thread, and cannot keep more than these busy.
_MOST_THREADS = 4


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, a few items ahead. A table of one block starts no thread."""
    items, threads = iter(items), min(_MOST_THREADS, pa.cpu_count())
    first = list(islice(items, 2))
    if len(first) < 2 or threads < 2:
        yield from map(function, chain(first, items))
        return
    pool = ThreadPoolExecutor(threads, "oarlock-table")
    try:
        pending: deque[Future[U]] = deque(pool.submit(function, first.pop(0)) for _ in range(2))
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this on one of those very threads.
        pool.shutdown(wait=False, cancel_futures=True)


def numbered(batches: Iterable[pa.RecordBatch], first: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each with the number of its first row."""
    for batch in batches:
        yield first, batch
        first += len(batch)
