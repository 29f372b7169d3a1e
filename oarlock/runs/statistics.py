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

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> "Moments":
        """Those of one matrix."""
        moments, gaps = cls(values.shape[1]), np.isnan(values)
        has_gaps = gaps.any()
        moments.rows = len(values)
        moments.count += len(values) - (gaps.sum(axis=0) if has_gaps else 0)
        sums = (np.where(gaps, 0, values) if has_gaps else values).sum(axis=0)
        moments.mean = sums / np.maximum(moments.count, 1)
        centred = values - moments.mean
        if has_gaps:
            centred[gaps] = 0
        moments._squares = np.einsum("ij,ij->j", centred, centred)
        moments.least, moments.most = np.fmin.reduce(values), np.fmax.reduce(values)
        moments._rounding = np.fmax.reduce(_rounding(values))
        return moments

    def add(self, values: NDArray[np.float64]) -> None:
        """Count more rows."""
        self.merge(Moments.of(values))

    def merge(self, other: "Moments") -> None:
        """Chan's update, which loses nothing to a large offset."""
        change, share = (
            other.mean - self.mean,
            other.count / np.maximum(self.count + other.count, 1),
        )
        self._squares += other._squares + change**2 * self.count * share
        self.mean += change * share
        self.count += other.count
        self.rows += other.rows
        self.least, self.most = np.fmin(self.least, other.least), np.fmax(self.most, other.most)
        self._rounding = np.fmax(self._rounding, other._rounding)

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
