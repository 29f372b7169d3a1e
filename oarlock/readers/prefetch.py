"""Reading, and mapping, ahead of the consumer on background threads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from oarlock.base.checks import whole_number
from oarlock.readers.protocol import Reader, ReaderLike, as_reader, reading
from oarlock.readers.snapshots import snapshot
from oarlock.readers.threads import Crew

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class _End:
    """Stands in for the item at the position where the pass ended or failed."""

    error: BaseException | None = None


# Only at the interpreter's exit can a stopped crew still have a consumer. It is another daemon
# thread, which this ends quietly and without letting it take the cut pass for a whole one.
_STOPPED = _End(SystemExit())


def buffered(reader: ReaderLike[T], size: int) -> Reader[T]:
    """Read up to `size` samples ahead on a thread, keeping their order."""
    source = as_reader(reader)
    size = whole_number("size", size)

    def prefetched() -> Iterator[T]:
        with Crew() as crew:
            results, room = SimpleQueue[Any](), crew.queue()
            crew.start(partial(_feed, crew, source, size, room, results, results))
            yield from _in_order(results, room)

    return prefetched


def map_ahead(
    function: Callable[[T], U],
    source: Callable[[], Iterable[T]],
    threads: int,
    ahead: int,
    order: bool,
) -> Iterator[U]:
    """One pass of `function` over `source` on `threads` threads, with `ahead` samples under way."""
    with Crew() as crew:
        results, tasks, room = SimpleQueue[Any](), crew.queue(), crew.queue()
        for _ in range(threads):
            crew.start(partial(_work, crew, function, tasks, results))
        # The source keeps to one thread of its own: a database connection, say, insists on that.
        crew.start(partial(_feed, crew, source, ahead, room, tasks, results))
        yield from (_in_order if order else _as_finished)(results, room)


def _feed(
    crew: Crew,
    source: Callable[[], Iterable[Any]],
    ahead: int,
    room: SimpleQueue[None],
    out: SimpleQueue[Any],
    results: SimpleQueue[Any],
) -> None:
    """Put (position, sample) into `out`. Past the first `ahead`, each takes a token from `room`."""
    position, end = 0, _End()
    try:
        with reading(source) as samples:
            for sample in samples:
                out.put((position, snapshot(sample)))
                position += 1
                if position >= ahead:
                    room.get()
                if crew.stopped:
                    end = _STOPPED
                    break
    except BaseException as error:
        end = _End(error)
    results.put((position, end))


def _work(
    crew: Crew, function: Callable[[Any], Any], tasks: SimpleQueue[Any], results: SimpleQueue[Any]
) -> None:
    while (task := tasks.get()) is not None:
        position, sample = task
        try:
            result = _STOPPED if crew.stopped else snapshot(function(sample))
        except BaseException as error:
            result = _End(error)
        results.put((position, result))


def _in_order(results: SimpleQueue[Any], room: SimpleQueue[None]) -> Iterator[Any]:
    """Yield by position, so that an error too comes at the same place whatever the timing."""
    early: dict[int, Any] = {}
    position = 0
    while True:
        while position not in early:
            at, item = results.get()
            early[at] = item
        item = early.pop(position)
        if type(item) is _End:
            if item.error is not None:
                raise item.error
            return
        position += 1
        room.put(None)
        yield item


def _as_finished(results: SimpleQueue[Any], room: SimpleQueue[None]) -> Iterator[Any]:
    given, total = 0, None
    while given != total:
        position, item = results.get()
        if type(item) is not _End:
            given += 1
            room.put(None)
            yield item
        elif item.error is not None:
            raise item.error
        else:
            total = position
