"""Readers of arrays that are already in memory, or mapped into it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.readers.protocol import Reader
from oarlock.readers.seeking import SeekingReader, array_fingerprint
from oarlock.readers.transforms.snapshots import snapshot


def np_array(*arrays: ArrayLike, **fields: ArrayLike) -> Reader[Any]:
    """Rows along the first axis: of one array as they are, of several as tuples, by name as dicts.

    Each row is a copy, so editing it leaves the array as it was.

    Args:
        *arrays: Arrays of shape [samples, ...], all of one length.
        **fields: Such arrays by name, in place of `arrays`.

    Example:
        >>> import numpy as np
        >>> from oarlock import readers
        >>> reader = readers.np_array(x=np.zeros((100, 3)), y=np.arange(100))
        >>> next(reader())["x"].shape
        (3,)
    """
    if bool(arrays) == bool(fields):
        raise ArgumentError(
            "np_array takes arrays either by position, as in np_array(images, labels), or by name, "
            f"as in np_array(pixel=images, label=labels), but got {'both' if arrays else 'none'}."
        )
    labels = [repr(name) for name in fields] or [str(n + 1) for n in range(len(arrays))]
    columns = list(map(_column, labels, arrays or fields.values()))
    for label, column in zip(labels, columns, strict=True):
        if len(column) != len(columns[0]):
            raise ArgumentError(
                f"Array {label} of np_array has {len(column)} rows, but array {labels[0]} has "
                f"{len(columns[0])}. Each needs one row per sample, along its first axis."
            )

    def rows(first: int) -> Iterator[Any]:
        streams = [map(snapshot, column[first:]) for column in columns]
        if fields:
            for row in zip(*streams, strict=True):
                yield dict(zip(fields, row, strict=False))
        else:
            yield from streams[0] if len(streams) == 1 else zip(*streams, strict=True)

    def fingerprint() -> str:
        named = zip(labels, columns, strict=True)
        return ", ".join(f"{label}: {array_fingerprint(column)}" for label, column in named)

    # The bytes of an array of objects are addresses, which say nothing about the data.
    plain = not any(column.dtype.hasobject for column in columns)
    return SeekingReader(rows, fingerprint if plain else None)


def _column(label: str, value: ArrayLike) -> NDArray[Any]:
    if isinstance(value, Mapping):
        raise ArgumentError(
            f"Array {label} of np_array is a {type(value).__name__}, not an array. To get dict "
            "samples from it, write np_array(**arrays)."
        )
    try:
        column = np.asarray(value)
    except ValueError as error:
        raise ArgumentError(
            f"Array {label} of np_array must have rows of one shape, got {describe(value)}. A list "
            "of samples is a reader as it is, and compose joins several."
        ) from error
    if column.ndim == 0:
        raise ArgumentError(
            f"Array {label} of np_array must have one row per sample, got {describe(value)}."
        )
    return column
