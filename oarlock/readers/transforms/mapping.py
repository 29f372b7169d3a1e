"""Decorators that apply a function to every sample."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, Self, TypeVar

from oarlock.base.checks import flag, whole_number
from oarlock.base.posix import require_posix_signals
from oarlock.base.ranks import rank, world_size
from oarlock.base.rounds import OUTSIDE, Rounds, current_rounds
from oarlock.readers.arguments import as_readers, check_function
from oarlock.readers.draws import Draw, Draws
from oarlock.readers.protocol import Batch, Reader, ReaderLike, as_reader, reading, side_by_side
from oarlock.readers.seeking import SeekingReader, derived, from_item
from oarlock.readers.transforms.snapshots import snapshot
from oarlock.readers.workers.prefetch import map_ahead, thread_workers

U = TypeVar("U")

_MOST_WORKERS = 1024


def map_readers(
    func: Callable[..., U], *readers: ReaderLike[Any], seed: int | None = None
) -> Reader[U]:
    """Call `func` with one sample from each reader, until the shortest ends.

    It gets copies, which it may edit in place and return. A further argument named `rng` gets a
    NumPy generator, with other numbers for each sample, pass and further reading within a pass.
    They follow from `seed`, so a run repeats and resumes exactly. No seed stands for 0, but a
    trainer refuses two such mappers that it reads at once, since they would draw alike.

    Args:
        func: Takes a sample of each reader, and returns the new sample.
        *readers: Readers, or lists of samples.
        seed: Picks the numbers of `rng`.

    Example:
        >>> from oarlock import readers
        >>> list(readers.map_readers(lambda x: 2 * x, [1, 2])())
        [2, 4]
        >>> noisy = readers.map_readers(lambda x, rng: x + rng.normal(), [1.0, 2.0], seed=3)
        >>> list(noisy()) == list(noisy())
        False
    """
    call = _Call.checked("func", func, len(readers) or 1, seed, "map_readers(func, *readers)")
    sources = as_readers(readers, "map_readers")
    draws = call.draws(seeded=seed is not None)

    def mapped(this: AbstractContextManager[Draw | None], first: int) -> Iterator[U]:
        rounds = current_rounds()
        shards = rounds.shards
        with this as draw, side_by_side([from_item(each, first) for each in sources]) as streams:
            apply = replace(call, draw=draw)
            rows = zip(*(map(snapshot, each) for each in streams), strict=False)
            # The built-in map would take a StopIteration from `func` for the end of the pass.
            for position, samples in _numbered(rows, first, rounds, shards):
                yield apply(position, *samples)

    return derived(lambda first: mapped(call.next_round(draws), first), sources, call.settings)


def xmap_readers(
    mapper: Callable[..., U],
    reader: ReaderLike[Any],
    process_num: int = 4,
    buffer_size: int = 64,
    order: bool = True,
    *,
    processes: bool = False,
    seed: int | None = None,
) -> Reader[U]:
    """Like `map_readers`, on `process_num` workers that are up to `buffer_size` samples ahead.

    The workers are threads, or with `processes` new interpreters that each get a copy of `mapper`
    at the start of a pass. In those, every random generator is seeded anew for each sample.
    Without `order`, results come as they are finished, so a run cannot be repeated exactly.

    Example:
        >>> from oarlock import readers
        >>> list(readers.xmap_readers(lambda n: n * n, range(4), 2, processes=True)())
        [0, 1, 4, 9]
    """
    call = _Call.checked("mapper", mapper, 1, seed, "xmap_readers(mapper, reader)")
    source = as_reader(reader)
    workers = whole_number("process_num", process_num, most=_MOST_WORKERS)
    ahead = max(whole_number("buffer_size", buffer_size), workers)
    order, processes = flag("order", order), flag("processes", processes)
    if processes:
        require_posix_signals("processes=True", "Leave it out to use threads.")
    draws = call.draws(seeded=seed is not None)

    def tasks(first: int) -> Iterator[tuple[int, Any]]:
        rounds = current_rounds()
        shards = rounds.shards
        with reading(from_item(source, first)) as samples:
            yield from _numbered(samples, first, rounds, shards)

    def mapped(this: AbstractContextManager[Draw | None], first: int) -> Iterator[U]:
        with this as draw:
            apply = replace(call, draw=draw, place=current_rounds().new_place()).on_worker
            if processes:
                # Only worker processes need cloudpickle and POSIX signals.
                from oarlock.readers.workers.processes import process_workers

                hire = process_workers(apply, call.seed)
            else:
                hire = thread_workers(apply)
            yield from map_ahead(hire, partial(tasks, first), workers, ahead, order)

    def start(first: int) -> Iterator[U]:
        # Any generator in a worker process may be drawn from, so those count as a random reader.
        return mapped(draws.next_round() if processes else call.next_round(draws), first)

    return derived(start, [source], call.settings) if order else SeekingReader(start, None, False)


def _numbered(
    samples: Iterator[Any], first: int, rounds: Rounds, shards: int
) -> Iterable[tuple[int, Any]]:
    """The samples with their positions. A shard's have those of the whole, which no other has.

    `shards` is how many `rounds` had started before the samples' reader.
    """
    if world_size() == 1:
        return enumerate(samples, first)
    head = list(islice(samples, 1))
    start, stride = (rank(), world_size()) if rounds.shards > shards else (0, 1)
    return zip(count(first * stride + start, stride), chain(head, samples), strict=False)


@dataclass(frozen=True)
class _Call:
    """The user's function, with all that a worker needs to call it on a sample."""

    function: Callable[..., Any]
    seed: int
    rng: inspect.Parameter | None
    draw: Draw | None = None
    place: tuple[int, ...] = ()

    @classmethod
    def checked(
        cls, name: str, function: Callable[..., Any], samples: int, seed: int | None, usage: str
    ) -> Self:
        rng = _rng_parameter(function, samples)
        call = cls(function, 0 if seed is None else whole_number("seed", seed, least=0), rng)
        if rng is None:
            check_function(name, function, samples, usage)
        elif rng.kind is rng.POSITIONAL_ONLY:
            check_function(name, function, samples + 1, usage)
        else:
            check_function(name, partial(function, rng=None), samples, usage)
        return call

    @property
    def settings(self) -> str:
        return "map" if self.rng is None else f"map[seed {self.seed}]"

    def draws(self, *, seeded: bool) -> Draws:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return Draws(self.seed, None if seeded or self.rng is None else name)

    def next_round(self, draws: Draws) -> AbstractContextManager[Draw | None]:
        return nullcontext() if self.rng is None else draws.next_round()

    def on_worker(self, position: int, sample: Any) -> Any:
        """Workers take samples in any order, so readers that one starts count for it alone."""
        rounds = Rounds({}, prefix=(*self.place, position)) if self.place else OUTSIDE
        return rounds.call(self, position, sample)

    def __call__(self, position: int, *samples: Any) -> Any:
        if self.rng is None or self.draw is None:
            return _keep_batch(samples[0], self.function(*samples))
        rng = self.draw.generator(position)
        if self.rng.kind is self.rng.POSITIONAL_ONLY:
            return _keep_batch(samples[0], self.function(*samples, rng))
        return _keep_batch(samples[0], self.function(*samples, rng=rng))


def _rng_parameter(function: Callable[..., Any], samples: int) -> inspect.Parameter | None:
    """The argument named `rng`, unless it takes a sample or the user has bound a value to it."""
    # A wrapper that takes *args and **kwargs shows `rng` only in the function that it wraps.
    for follow_wrapped in (False, True):
        try:
            parameters = inspect.signature(function, follow_wrapped=follow_wrapped).parameters
        except (TypeError, ValueError):
            return None
        if (rng := parameters.get("rng")) is not None:
            unbound = rng.default is rng.empty or rng.default is None
            spare = rng.kind is rng.KEYWORD_ONLY or (
                rng.kind <= rng.POSITIONAL_OR_KEYWORD and list(parameters).index("rng") >= samples
            )
            return inspect.Parameter("rng", rng.kind) if unbound and spare else None
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            break
    return None


def _keep_batch(given: object, result: Any) -> Any:
    """A list of samples that was made from a batch is still a batch."""
    if (
        isinstance(given, Batch)
        and type(result) is list
        and all(isinstance(sample, dict | tuple) for sample in result)
    ):
        return Batch(result)
    return result
