"""What is counted over the training rows, a batch of columns at a time."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.topology.inputs.vocabularies import text_of

# In standard deviations. Below it an input stays float32, as users of an exported model expect.
_HARMLESS_ROUNDING = 1e-3
MOST_COUNTED = 200_000


class Moments:
    """For each column of some matrices, figures of the values that are not NaN."""

    def __init__(self, size: int) -> None:
        self.rows = 0
        self.count, self.mean, self._squares, self._rounding = np.zeros((4, size))
        self.least, self.most = np.full(size, np.inf), np.full(size, -np.inf)

    def add(self, values: NDArray[np.float64]) -> None:
        """Chan's update, which loses nothing to a large offset."""
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        change, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + change**2 * self.count * share
        self.mean += change * share
        self.count += count
        self.rows += len(values)
        self.least = np.fmin(self.least, np.fmin.reduce(values))
        self.most = np.fmax(self.most, np.fmax.reduce(values))
        self._rounding = np.fmax(self._rounding, np.fmax.reduce(_rounding(values)))

    @property
    def varies(self) -> NDArray[np.bool_]:
        """Whether a column has different values."""
        return np.asarray(self.least < self.most)

    @property
    def scale(self) -> NDArray[np.float64]:
        """The standard deviation, or 1 for a constant."""
        deviation = np.sqrt(self._squares / np.maximum(self.count, 1))
        return np.where(self.varies & (deviation > np.finfo(np.float32).tiny), deviation, 1)

    @property
    def blurred(self) -> NDArray[np.bool_]:
        """Whether float32 would lose a part of the differences within a column."""
        error = (self._rounding + _rounding(self.mean)) / self.scale
        return np.asarray(self.varies & (error > _HARMLESS_ROUNDING))

    @property
    def float32_step(self) -> NDArray[np.float64]:
        """The gap between float32 numbers at a column's largest value, or 0 for a constant."""
        largest = np.where(self.varies, np.maximum(abs(self.least), abs(self.most)), 0)
        return np.asarray(np.spacing(largest.astype(np.float32)) * self.varies, np.float64)


def _rounding(values: Any) -> Any:
    return abs(values - values.astype(np.float32))


def value_counts(arrays: Iterable[pa.Array]) -> Counter[str]:
    """How often each value comes, as `text_of` writes it. Of very many, the rarest are left out."""
    counts: Counter[str] = Counter()
    for array in arrays:
        values, times = (each.to_pylist() for each in array.value_counts().flatten())
        for value, count in zip(values, times, strict=True):
            counts[text_of(value)] += count
        if len(counts) > 2 * MOST_COUNTED:
            counts = Counter(dict(counts.most_common(MOST_COUNTED)))
    return counts
