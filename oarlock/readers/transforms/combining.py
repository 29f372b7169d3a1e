"""Decorators that make one reader of several: end to end, or side by side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, TypeVar

from oarlock.base.checks import flag
from oarlock.base.errors import DataError
from oarlock.base.ranks import world_size
from oarlock.readers.arguments import as_readers
from oarlock.readers.protocol import Batch, Reader, ReaderLike, reading, side_by_side
from oarlock.readers.splits import PARTLY_SHARDED, current_split, shards_started
from oarlock.readers.transforms.sharding import own_part

T = TypeVar("T")

_ENDED = object()


class ComposeNotAligned(DataError):
    """The readers given to `compose` differ in length."""


def chain(*readers: ReaderLike[T]) -> Reader[T]:
    """The samples of each reader in turn. A reader starts when the one before it has ended."""
    sources = as_readers(readers, "chain")

    def chained() -> Iterator[T]:
        # Whether the readers so far are shards, once one has shown that.
        are_shards: bool | None = None
        for source in sources:
            before = shards_started()
            with reading(source) as samples:
                if world_size() == 1:
                    yield from samples
                elif are_shards:
                    yield from own_part(samples, current_split(), before)
                else:
                    first = list(islice(samples, 1))
                    is_shard = shards_started() > before
                    if is_shard and are_shards is False:
                        raise DataError(f"In readers.chain, {PARTLY_SHARDED}")
                    are_shards = is_shard if first or is_shard else are_shards
                    yield from first
                    yield from samples

    return chained


def compose(*readers: ReaderLike[Any], check_alignment: bool = True) -> Reader[Any]:
    """Join the readers' samples side by side.

    If all are dicts they merge into one dict. Otherwise they make one flat tuple, in which tuples
    are spliced. Batches are joined sample by sample. Readers of different lengths raise
    `ComposeNotAligned`, or without `check_alignment` end with the shortest.
    """
    sources = as_readers(readers, "compose")
    check_alignment = flag("check_alignment", check_alignment)

    def composed() -> Iterator[Any]:
        with side_by_side(sources) as streams:
            if check_alignment:
                rows: Iterator[tuple[Any, ...]] = zip_longest(*streams, fillvalue=_ENDED)
            else:
                rows = zip(*streams, strict=False)
            for position, parts in enumerate(rows):
                for part in parts:
                    if part is _ENDED:
                        raise _not_aligned(parts, position)
                yield _join(parts, position)

    return composed


def _not_aligned(parts: Sequence[object], position: int) -> ComposeNotAligned:
    ended = [part is _ENDED for part in parts]
    return ComposeNotAligned(
        f"Reader {ended.index(True) + 1} of compose ended after {position} samples, but reader "
        f"{ended.index(False) + 1} has more. Give them the same length, or pass "
        "check_alignment=False to end with the shortest."
    )


def _join(parts: Sequence[Any], position: int) -> Any:
    first = parts[0]
    if isinstance(first, Batch) and all(isinstance(part, Batch) for part in parts):
        if len(set(sizes := [len(part) for part in parts])) > 1:
            raise ComposeNotAligned(
                f"The readers of compose gave batches of sizes {sizes} as batch {position}, and "
                "they must be equal. Compose the samples first, then batch them."
            )
        return Batch(_join(row, position) for row in zip(*parts, strict=True))
    if isinstance(first, Mapping) and all(isinstance(part, Mapping) for part in parts):
        return _merge(parts, position)
    flat: list[Any] = []
    for part in parts:
        flat += part if isinstance(part, tuple) else (part,)
    return tuple(flat)


def _merge(parts: Sequence[Mapping[Any, Any]], position: int) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for number, part in enumerate(parts, 1):
        for key in part:
            if key in merged:
                earlier = next(n for n, other in enumerate(parts, 1) if key in other)
                raise DataError(
                    f"Readers {earlier} and {number} of compose both gave the field {key!r} in "
                    f"sample {position}, and a field can have only one value. Rename one of them "
                    "with map_readers."
                )
        merged.update(part)
    return merged
