"""Arrays whose values lie in pieces, on devices or in files, and are read only where asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[tuple[int, int], ...]
"""A part of an array: its start and its end on each axis."""

_CHUNK_VALUES = 1 << 21


@dataclass(frozen=True, eq=False)
class LazyArray:
    """`np.asarray` reads all of it.

    Attributes:
        read: Gives the values in a box, as a new array.
        recipe: If it is not None, arrays with the same one are equal.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Box], NDArray[Any]]
    recipe: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(whole_box(self.shape)), dtype)


def whole_box(shape: Sequence[int]) -> Box:
    """All of an array."""
    return tuple((0, length) for length in shape)


def box_of(index: Any, shape: Sequence[int]) -> Box:
    """That of a tuple of slices, one for each axis."""
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def index_of(box: Box, inside: Box | None = None) -> tuple[slice, ...]:
    """The slices that pick `box` from a whole array, or from the part of one that is `inside`."""
    starts = [0] * len(box) if inside is None else [start for start, _ in inside]
    return tuple(slice(a - at, b - at) for (a, b), at in zip(box, starts, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    """That of the values in it."""
    return tuple(end - start for start, end in box)


def part_of(array: Any, box: Box) -> NDArray[Any]:
    """A copy of the values in a box of a lazy or a NumPy array."""
    if isinstance(array, LazyArray):
        return array.read(box)
    return np.array(np.asarray(array)[index_of(box)], order="C")


def from_pieces(shape: Sequence[int], dtype: Any, pieces: Sequence[tuple[Box, Any]]) -> LazyArray:
    """The array that these boxes make up, each with its values. Elsewhere it is zero."""

    def read(box: Box) -> NDArray[Any]:
        values = np.zeros(shape_of(box), dtype)
        for place, piece in pieces:
            both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, place, strict=True))
            if all(start < end for start, end in both):
                inner = box_of(index_of(both, place), shape_of(place))
                if both == box:
                    return part_of(piece, inner)
                values[index_of(both, box)] = part_of(piece, inner)
        return values

    return LazyArray(tuple(shape), np.dtype(dtype), read)


def from_rows(
    shape: Sequence[int], dtype: Any, start: Callable[[], Callable[[int, int], NDArray[Any]]]
) -> LazyArray:
    """An array of one axis or more, that is read a few rows at a time.

    Args:
        start: Begins a reading. Its result gives the rows from one number to another, and is asked
            for later ones each time.
    """
    step = max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))

    def read(box: Box) -> NDArray[Any]:
        values, rows, (first, end) = np.empty(shape_of(box), dtype), start(), box[0]
        for at in range(first, end, step):
            chunk = rows(at, min(at + step, end)).reshape(-1, *shape[1:])
            values[at - first : at - first + step] = chunk[:, *index_of(box[1:])]
        return values

    return LazyArray(tuple(shape), np.dtype(dtype), read)


def is_global(array: Any) -> bool:
    """Whether it is an array of JAX that also lies on the devices of other processes."""
    return not getattr(array, "is_fully_addressable", True)


def is_spread(array: Any) -> bool:
    """Whether it is an array of JAX of which some process holds only a part."""
    return is_global(array) and spreads(array.sharding, array.shape)


@lru_cache(4096)
def spreads(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether some process would hold only a part of such an array."""
    held: dict[int, set[Box]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        held.setdefault(device.process_index, set()).add(box_of(index, shape))
    return len(set(map(frozenset, held.values()))) > 1


def held_here(array: Any) -> Any:
    """An array that is not spread, in a form that NumPy reads without the other processes."""
    if not is_global(array):
        return array
    if array.is_fully_replicated:
        return array.addressable_data(0)
    pieces = {box_of(each.index, array.shape): each.data for each in array.addressable_shards}
    return from_pieces(array.shape, array.dtype, list(pieces.items()))
