"""Arrays as the rows of a table."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.tables import byte_count
from oarlock.parameters.formats.common import type_name

NUMBER_COLUMNS = range(3, 9)

_HEADING = ("parameter", "shape", "type", "values", "mean", "std", "min", "max", "not finite")
_CHUNK = 1 << 20


def listing(arrays: Iterable[tuple[str, NDArray[Any] | None]]) -> tuple[list[tuple[str, ...]], str]:
    """The rows, heading first, and a line of totals. None stands for an array that was freed."""
    rows: list[tuple[str, ...]] = [_HEADING]
    values = size = 0
    for name, array in arrays:
        if array is None:
            row: tuple[str, ...] = (name, "", "freed")
        else:
            shape = " x ".join(map(str, array.shape)) or "scalar"
            row = (name, shape, type_name(array), f"{array.size:,}", *_figures(array))
            values, size = values + array.size, size + array.nbytes
        rows.append(row + ("",) * (len(_HEADING) - len(row)))
    count = len(rows) - 1
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    return rows, f"{count:,} array{'s' * (count != 1)}, {values:,} values, {byte_count(size)}"


def _figures(array: NDArray[Any]) -> list[str]:
    """Those of the finite values, or if complex their magnitudes, then the number of others."""
    if type_name(array) == "bytes":
        return []
    count, total, low, high = 0, 0.0, math.inf, -math.inf
    with np.errstate(all="ignore"):
        for part in _finite_parts(array):
            count, total = count + part.size, total + part.sum()
            low, high = part.min(initial=low), part.max(initial=high)
        mean = total / max(count, 1)
        squares = sum(np.square(part - mean).sum() for part in _finite_parts(array))
    figures = [f"{each:.4g}" for each in (mean, math.sqrt(squares / max(count, 1)), low, high)]
    return [*(figures if count else [""] * 4), f"{array.size - count:,}" * (count < array.size)]


def _finite_parts(array: NDArray[Any]) -> Iterator[NDArray[np.float64]]:
    """In pieces, since a large table would not fit in memory again as float64."""
    flat = array.reshape(-1)
    for at in range(0, flat.size, _CHUNK):
        part = flat[at : at + _CHUNK]
        part = (abs(part) if part.dtype.kind == "c" else part).astype(np.float64)
        yield part[np.isfinite(part)]
