"""Reading, and mapping, ahead of the consumer on background threads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeAlias, TypeVar

from oarlock.base.checks import whole_number
from oarlock.base.errors import OarlockError
from oarlock.base.rounds import Branch, current_rounds
from oarlock.readers.protocol import Reader, ReaderLike, as_reader, reading
from oarlock.readers.seeking import derived, from_item
from oarlock.readers.transforms.snapshots import snapshot
from oarlock.readers.workers.threads import POLL_S, Crew, take

T = TypeVar("T")


class WorkerError(OarlockError, RuntimeError):
    """A worker process of `xmap_readers` died."""


class Worker(Protocol):
    """What one thread maps its samples with."""

    def map(self, position: int, sample: Any) -> Any:
        """The result for a sample, which nothing else refers to."""

    def check(self) -> None:
        """Raise if this worker can do no more."""


Hire: TypeAlias = Callable[[Crew], AbstractContextManager[Worker]]
"""Makes a worker, on the thread that will use it."""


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

    def prefetched(first: int) -> Iterator[T]:
        with current_rounds().branch() as rounds, Crew() as crew:
            results, room, rest = SimpleQueue[Any](), crew.queue(), from_item(source, first)
            crew.start(partial(_feed, crew, rounds, rest, size, room, results, results))
            yield from rounds.delivering(_in_order(results, room))

    return derived(prefetched, [source])


def thread_workers(apply: Callable[[int, Any], Any]) -> Hire:
    """Workers that call `apply(position, sample)` on their own thread."""
    return lambda crew: nullcontext(_OnThread(apply))


@dataclass(frozen=True)
class _OnThread:
    apply: Callable[[int, Any], Any]

    def map(self, position: int, sample: Any) -> Any:
        return snapshot(self.apply(position, sample))

    def check(self) -> None:
        """A thread cannot be lost."""


def map_ahead(
    hire: Hire, source: Callable[[], Iterable[Any]], workers: int, ahead: int, order: bool
) -> Iterator[Any]:
    """One pass of that many `workers` over `source`, with `ahead` samples under way.

    `source` gives each sample in a pair, after the position that a worker is told.
    """
    with current_rounds().branch() as rounds, Crew() as crew:
        results, tasks, room = SimpleQueue[Any](), crew.queue(), crew.queue()
        for _ in range(workers):
            crew.start(partial(_work, crew, hire, tasks, results))
        # The source keeps to one thread of its own: a database connection, say, insists on that.
        crew.start(partial(_feed, crew, rounds, source, ahead, room, tasks, results))
        yield from rounds.delivering((_in_order if order else _as_finished)(results, room))


def _feed(
    crew: Crew,
    rounds: Branch,
    source: Callable[[], Iterable[Any]],
    ahead: int,
    room: SimpleQueue[None],
    out: SimpleQueue[Any],
    results: SimpleQueue[Any],
) -> None:
    """Put (position, sample) into `out`. Past the first `ahead`, each takes a token from `room`."""
    position, end = 0, _End()
    try:
        with rounds.entered(), reading(source) as samples:
            for sample in samples:
                out.put((position, snapshot(sample)))
                rounds.position = position = position + 1
                if position >= ahead:
                    room.get()
                if crew.stopped:
                    end = _STOPPED
                    break
    except BaseException as error:
        end = _End(error)
    results.put((position, end))


def _work(crew: Crew, hire: Hire, tasks: SimpleQueue[Any], results: SimpleQueue[Any]) -> None:
    """Map tasks until the crew stops. The loss of the worker is reported with no position."""
    try:
        with hire(crew) as worker:
            while (task := _next_task(crew, worker, tasks)) is not None:
                position, numbered = task
                try:
                    result = _STOPPED if crew.stopped else worker.map(*numbered)
                except WorkerError:
                    raise
                except BaseException as error:
                    result = _End(error)
                results.put((position, result))
    except BaseException as error:
        results.put((None, _End(error)))


def _next_task(crew: Crew, worker: Worker, tasks: SimpleQueue[Any]) -> Any:
    while True:
        try:
            return tasks.get(timeout=10 * POLL_S)
        except Empty:
            if not crew.stopped:
                worker.check()


def _in_order(results: SimpleQueue[Any], room: SimpleQueue[None]) -> Iterator[Any]:
    """Yield by position, so that an error too comes at the same place whatever the timing."""
    early: dict[int, Any] = {}
    position = 0
    while True:
        while position not in early:
            at, item = take(results)
            if at is None:
                raise item.error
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
        position, item = take(results)
        if type(item) is not _End:
            given += 1
            room.put(None)
            yield item
        elif item.error is not None:
            raise item.error
        else:
            total = position
