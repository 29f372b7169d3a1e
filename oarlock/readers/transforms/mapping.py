"""Decorators that apply a function to every sample."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

import numpy as np

from oarlock.base.checks import flag, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.passes import current_pass
from oarlock.readers.arguments import as_readers, check_function
from oarlock.readers.protocol import Batch, Reader, ReaderLike, as_reader, reading
from oarlock.readers.seeking import SeekingReader, derived, from_item
from oarlock.readers.transforms.snapshots import snapshot
from oarlock.readers.workers.prefetch import map_ahead, thread_workers

U = TypeVar("U")

_MOST_WORKERS = 1024


def map_readers(func: Callable[..., U], *readers: ReaderLike[Any], seed: int = 0) -> Reader[U]:
    """Call `func` with one sample from each reader, until the shortest ends.

    It gets copies, which it may edit in place and return. A further argument named `rng` gets a
    NumPy generator that depends on `seed`, the pass and the position alone.
    """
    call = _Call.checked("func", func, len(readers) or 1, seed, "map_readers(func, *readers)")
    sources = as_readers(readers, "map_readers")
    calls = count()

    def mapped(number: int, first: int) -> Iterator[U]:
        apply = call.for_pass(number, first)
        with ExitStack() as stack:
            streams = [
                map(snapshot, stack.enter_context(reading(from_item(source, first))))
                for source in sources
            ]
            # The built-in map would take a StopIteration from `func` for the end of the pass.
            for position, samples in enumerate(zip(*streams, strict=False)):
                yield apply(position, *samples)

    return derived(lambda first: mapped(next(calls), first), sources, call.settings)


def xmap_readers(
    mapper: Callable[..., U],
    reader: ReaderLike[Any],
    process_num: int = 4,
    buffer_size: int = 64,
    order: bool = True,
    *,
    processes: bool = False,
    seed: int = 0,
) -> Reader[U]:
    """Like `map_readers`, on `process_num` workers that are up to `buffer_size` samples ahead.

    The workers are threads, or with `processes` new interpreters that each get a copy of `mapper`
    at the start of a pass. Without `order`, results come as they are finished, so a run cannot be
    repeated exactly.
    """
    call = _Call.checked("mapper", mapper, 1, seed, "xmap_readers(mapper, reader)")
    source = as_reader(reader)
    workers = whole_number("process_num", process_num, most=_MOST_WORKERS)
    ahead = max(whole_number("buffer_size", buffer_size), workers)
    order, processes = flag("order", order), flag("processes", processes)
    if processes and os.name != "posix":
        raise ArgumentError("processes=True needs Linux or macOS. Leave it out to use threads.")
    calls = count()

    def mapped(number: int, first: int) -> Iterator[U]:
        apply = call.for_pass(number, first)
        if processes:
            # Only worker processes need cloudpickle and POSIX signals.
            from oarlock.readers.workers.processes import process_workers

            hire = process_workers(apply, first)
        else:
            hire = thread_workers(apply)
        yield from map_ahead(hire, from_item(source, first), workers, ahead, order)

    def start(first: int) -> Iterator[U]:
        return mapped(next(calls), first)

    return derived(start, [source], call.settings) if order else SeekingReader(start, None, False)


@dataclass(frozen=True)
class _Call:
    """The user's function, with all that a worker needs to call it on a sample."""

    function: Callable[..., Any]
    seed: int
    rng: inspect.Parameter | None
    pass_number: int = 0
    first: int = 0

    @classmethod
    def checked(
        cls, name: str, function: Callable[..., Any], samples: int, seed: int, usage: str
    ) -> Self:
        rng = _rng_parameter(function, samples)
        call = cls(function, whole_number("seed", seed, least=0), rng)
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

    def for_pass(self, call: int, first: int) -> Self:
        """Ready for the current pass, or outside a trainer for the reader's `call`-th call."""
        number = current_pass()
        return replace(self, pass_number=call if number is None else number, first=first)

    def __call__(self, position: int, *samples: Any) -> Any:
        if self.rng is None:
            return _keep_batch(samples[0], self.function(*samples))
        key = [self.pass_number, self.first + position]
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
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
