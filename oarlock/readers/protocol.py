"""What a reader is, and how one is checked, started and ended."""

import inspect
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Generic, TypeAlias, TypeVar, cast

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, DataError
from oarlock.base.files import PathLike
from oarlock.base.passes import current_pass, reading_pass
from oarlock.base.ranks import world_size
from oarlock.base.rounds import Rounds, current_rounds
from oarlock.readers.blocks import BlockReader, RowBatches, Rows
from oarlock.readers.foreign import (
    announce_pass,
    by_index,
    has_epochs,
    is_indexed,
    makes_batches,
    mender_of,
)
from oarlock.readers.splits import current_split, noting_strays

T = TypeVar("T")

Reader: TypeAlias = Callable[[], Iterator[T]]
"""A callable with no arguments that returns a fresh iterator.

It may also have the methods `starting_at(n)`, a fresh iterator from item `n` of the current pass
on, and `fingerprint()`, a string that changes when any of its data does.
"""

ReaderLike: TypeAlias = Callable[[], Iterable[T]] | Iterable[T] | PathLike
"""A reader, a collection or loader that can be iterated again and again, a frame, or a path."""


class Batch(list[T]):
    """A list of samples that the trainer takes as one batch, through any other decorator."""


class ReadyBatches(Iterator[T]):
    """The items of a loader that is known to make batches, whatever `batch_size` says."""

    def __init__(self, source: Iterator[T], mend: Callable[[T], T]) -> None:
        self.source = source
        self._mend = mend

    def __next__(self) -> T:
        return self._mend(next(self.source))


class _Collection(Generic[T]):
    """A collection as a reader, with the optional methods of a reader if it has them."""

    __slots__ = ("_items", "fingerprint", "starting_at")

    def __init__(self, items: Iterable[T]) -> None:
        self._items = items
        for name in ("fingerprint", "starting_at"):
            if callable(method := getattr(items, name, None)):
                setattr(self, name, method)

    def __call__(self) -> Iterable[T]:
        announce_pass(self._items)
        return self._items


def as_reader(reader: ReaderLike[T], name: str = "reader") -> Callable[[], Iterable[T]]:
    """Check `reader` without calling it or taking a sample from it."""
    if isinstance(reader, Iterator):
        raise ArgumentError(
            f"{name} is a {type(reader).__name__} object, which can be read only once. Pass the "
            "function that makes it: `reader`, not `reader()`."
        )
    if callable(reader):
        _check_takes_no_arguments(reader, name)
        return reader
    # Those readers are built on this module.
    from oarlock.readers.sources.whole import reader_of

    if (whole := reader_of(reader)) is not None:
        return cast(Callable[[], Iterable[T]], whole)
    if _holds_items(reader):
        return _Collection(cast(Iterable[T], reader))
    raise ArgumentError(
        f"{name} must be a function that returns an iterator of samples, or a list of samples, "
        f"got {describe(reader)}.{_hint(reader)}"
    )


def is_same_reader(first: object, second: object) -> bool:
    """Whether `as_reader` made the two from one object, or from one method of one object."""
    first, second = map(_given_as, (first, second))
    return first is second or (inspect.ismethod(first) and first == second)


@contextmanager
def reading(reader: Callable[[], Iterable[T]], name: str = "reader") -> Iterator[Iterator[T]]:
    """Start a pass over `reader`, and close its iterator when the block is left."""
    items = reader()
    if not _holds_items(items):
        raise ArgumentError(
            f"{name} must return an iterator of samples, but returned {describe(items)}. "
            "Does it `return` where it should `yield`?"
        )
    with ExitStack() as stack:
        if isinstance(reader, _Collection) and has_epochs(items):
            stack.enter_context(_round_of_loader(items))
        iterator = by_index(items) if is_indexed(items) else iter(items)
        if inspect.isgenerator(iterator) or isinstance(iterator, Rows | RowBatches):
            stack.callback(iterator.close)
        if world_size() > 1 and not _is_ours(iterator):
            iterator = noting_strays(iterator)
        yield ReadyBatches(iterator, mender_of(items)) if makes_batches(items) else iterator


@contextmanager
def side_by_side(sources: Sequence[Callable[[], Iterable[T]]]) -> Iterator[list[Iterator[T]]]:
    """Start all `sources`. A random reader that several hold gives each the same numbers."""
    rounds, streams, branches = current_rounds(), [], []
    with ExitStack() as stack:
        for source in sources:
            if len(sources) == 1 or not rounds.counts:
                streams.append(stack.enter_context(reading(source)))
                continue
            branch = stack.enter_context(rounds.branch())
            with branch.entered():
                items = stack.enter_context(reading(source))
            streams.append(branch.delivering(branch.reading(items)))
            branches.append(branch)
        yield _aligned(streams, branches) if branches and world_size() > 1 else streams


def _aligned(streams: Sequence[Iterator[T]], branches: Sequence[Rounds]) -> list[Iterator[T]]:
    """Refuse a shard beside a whole reader, whose samples would be paired with the wrong ones."""
    firsts = [list(islice(each, 1)) for each in streams]
    if len({each.shards > 0 for each in branches}) > 1 and not current_split().presplit:
        raise DataError(
            "Of the readers that are read side by side, only some come through readers.shard, so "
            "their samples would be paired wrongly. Shard all of them, or the joined reader."
        )
    return [chain(*pair) for pair in zip(firsts, streams, strict=True)]


def _is_ours(iterator: object) -> bool:
    if isinstance(iterator, Rows | RowBatches):
        return True
    frame = getattr(iterator, "gi_frame", None)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("oarlock.readers.")


@contextmanager
def _round_of_loader(loader: object) -> Iterator[None]:
    """A loader that is read again within a pass is told an epoch that no pass is likely to have."""
    with current_rounds().one(loader) as later:
        if later:
            with reading_pass(zlib.crc32(repr((current_pass(), later)).encode()) >> 1):
                announce_pass(loader)
        yield


def _given_as(reader: object) -> object:
    if isinstance(reader, BlockReader) and reader.source is not None:
        return reader.source
    return reader._items if isinstance(reader, _Collection) else reader


def _holds_items(items: object) -> bool:
    plain = isinstance(items, Iterable) or is_indexed(items)
    return plain and not isinstance(items, str | bytes | Mapping)


def _hint(reader: object) -> str:
    if isinstance(reader, str | os.PathLike):
        return " A path must be that of a table, of an image or of a folder of images."
    if isinstance(reader, Mapping) and "train" in reader:
        return " If it holds several data sets, pick one, as in data['train']."
    if isinstance(reader, Mapping) and any(hasattr(each, "shape") for each in reader.values()):
        return " For whole arrays, use readers.np_array(**arrays)."
    return ""


def _check_takes_no_arguments(reader: Callable[..., object], name: str) -> None:
    try:
        signature = inspect.signature(reader, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind()
    except TypeError as error:
        raise ArgumentError(
            f"{name} must take no arguments, but calling it fails with: {error}. "
            "Wrap it, as in `lambda: reader(path)`."
        ) from None
