"""Batches whose samples differ in length, held in arrays of a few fixed shapes.

Sequences lie end to end, one row a step, so a layer that works row by row need not know of them.
The rows after the last step are padding. They repeat the first row, so whatever is finite on real
rows is finite on them too. Whatever combines rows must leave them out, as `Level`'s methods do.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.device import is_exporting


def _static() -> Any:
    return field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Level:
    """How rows are grouped into sequences.

    Attributes:
        lengths: The number of rows in each sequence.
        capacity: The number of rows, padding included.
        longest: A bound on the lengths.
    """

    lengths: Any
    capacity: int = _static()
    longest: int = _static()

    @property
    def starts(self) -> jax.Array:
        """Each sequence's first row."""
        starts: jax.Array = jnp.cumsum(self.lengths) - self.lengths
        return starts

    @property
    def valid(self) -> jax.Array:
        """For each row, whether it is real."""
        return jnp.arange(self.capacity) < jnp.sum(self.lengths)

    @property
    def segments(self) -> jax.Array:
        """Each row's sequence. For padding it is one past the last, which scatters drop."""
        ends = jnp.zeros(self.capacity, jnp.int32).at[jnp.cumsum(self.lengths)].add(1, mode="drop")
        return jnp.cumsum(ends)

    @property
    def positions(self) -> jax.Array:
        """Each row's step within its sequence, and 0 for padding."""
        return jnp.where(self.valid, jnp.arange(self.capacity) - self.spread(self.starts), 0)

    @property
    def mask(self) -> jax.Array:
        """[sequences, longest]: which places of `to_padded` are real."""
        return jnp.arange(self.longest)[None] < jnp.asarray(self.lengths)[:, None]

    def sum(self, rows: jax.Array) -> jax.Array:
        """The sum of each sequence's rows."""
        # Other runtimes scatter one value at a time, but gather whole rows.
        if is_exporting():
            return self.to_padded(rows).sum(axis=1, dtype=rows.dtype)
        return jax.ops.segment_sum(rows, self.segments, len(self.lengths), indices_are_sorted=True)

    def max(self, rows: jax.Array) -> jax.Array:
        """The maximum of each sequence's rows, with no gradient. It is -inf for an empty one."""
        rows = jax.lax.stop_gradient(rows)
        if is_exporting():
            is_real = jnp.issubdtype(rows.dtype, jnp.floating)
            lowest = -jnp.inf if is_real else jnp.iinfo(rows.dtype).min  # type: ignore[no-untyped-call]
            return self.to_padded(rows, fill=lowest).max(axis=1)
        return jax.ops.segment_max(rows, self.segments, len(self.lengths), indices_are_sorted=True)

    def spread(self, values: jax.Array) -> jax.Array:
        """One value a sequence, repeated for each of its rows."""
        segments = self.segments
        return jnp.take(values, jnp.where(self.valid, segments, segments[0]), axis=0, mode="clip")

    def to_padded(self, rows: jax.Array, *, reverse: bool = False, fill: float = 0) -> jax.Array:
        """[sequences, longest, ...], with each sequence at the start and `fill` after it."""
        steps, lengths = jnp.arange(self.longest)[None], jnp.asarray(self.lengths)[:, None]
        at = self.starts[:, None] + (lengths - 1 - steps if reverse else steps)
        at = jnp.where(self.mask, at, self.capacity)
        return jnp.take(rows, at, axis=0, mode="fill", fill_value=rows.dtype.type(fill).item())

    def from_padded(self, padded: jax.Array, *, reverse: bool = False) -> jax.Array:
        """The rows again, from what `to_padded` gives."""
        steps = self.spread(self.lengths) - 1 - self.positions if reverse else self.positions
        at = self.spread(jnp.arange(len(self.lengths))) * padded.shape[1] + steps
        return jnp.take(padded.reshape(-1, *padded.shape[2:]), at, axis=0, mode="clip")

    def repadded(self, rows: jax.Array) -> jax.Array:
        """`rows` with proper padding, through which no gradient flows."""
        if is_exporting():
            at = jnp.where(self.valid, jnp.arange(self.capacity), 0)
            return jnp.take(rows, at, axis=0, mode="clip")
        return jnp.where(along(self.valid, rows), rows, jax.lax.stop_gradient(rows[:1]))

    def ones_if_empty(self, rows: jax.Array) -> jax.Array:
        """`rows`, or ones where none is real, so that padding stays clear of a function's poles."""
        return jnp.where(self.valid[0], rows, 1)


Levels = tuple[Level, ...]
"""None for plain samples. A nested sequence has two: its sub-sequences, then their rows."""


def whole_samples(levels: Levels) -> Level:
    """The rows of each sample, whatever sub-sequences they are in."""
    if len(levels) == 1:
        return levels[0]
    outer, inner = levels
    longest = jax.core.min_dim(inner.capacity, outer.longest * inner.longest)
    return Level(outer.sum(jnp.asarray(inner.lengths)), inner.capacity, longest)


def along(mask: jax.Array, array: jax.Array) -> jax.Array:
    """`mask`, shaped to broadcast against `array` from the first axis on."""
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def resized(rows: jax.Array, capacity: int) -> jax.Array:
    """The same packed rows with more or less padding."""
    if is_exporting() and len(rows) != capacity:
        # Which of two symbolic sizes is the larger is known only when it runs.
        at = jnp.arange(capacity)
        return jnp.take(rows, jnp.where(at < len(rows), at, 0), axis=0, mode="clip")
    if len(rows) >= capacity:
        return rows[:capacity]
    more = jnp.broadcast_to(
        jax.lax.stop_gradient(rows[:1]), (capacity - len(rows), *rows.shape[1:])
    )
    return jnp.concatenate([rows, more])


def poisoned(rows: jax.Array, fine: jax.Array) -> jax.Array:
    """`rows` where `fine`. Otherwise NaN, or for ids one that is out of every range.

    This is for faults that the feeder cannot see, which must not give a plausible number.
    """
    bad = -2 if jnp.issubdtype(rows.dtype, jnp.integer) else jnp.nan
    return jnp.where(along(jnp.asarray(fine), rows), rows, bad)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """A [count, width] matrix as a list of entries. Padding has the column `width`."""

    rows: Any
    columns: Any
    values: Any
    count: int = _static()
    width: int = _static()

    def __len__(self) -> int:
        return self.count

    def dense(self) -> jax.Array:
        """The whole matrix. Only for a layer that holds an array of this size anyway."""
        zeros = jnp.zeros((self.count, self.width), jnp.float32)
        return zeros.at[self.rows, self.columns].add(self.values, mode="drop")

    def totals(self) -> jax.Array:
        """For each entry, the matrix's value there: the sum of all entries at that place."""
        order = jnp.lexsort((self.columns, self.rows))
        rows, columns = jnp.asarray(self.rows)[order], jnp.asarray(self.columns)[order]
        runs = jnp.cumsum((rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1)))
        places = jnp.zeros_like(runs).at[order].set(runs)
        return jax.ops.segment_sum(self.values, places, len(order) + 1)[places]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A batch of sequences, as a pytree. `unpack` gives them back one by one."""

    data: Any
    levels: Levels

    def __len__(self) -> int:
        return len(self.levels[0].lengths)

    def unpack(self) -> list[Any]:
        """For each sample an array with one row a step, or if nested a list of such arrays."""
        items: Any = np.array(self.data)
        for level in reversed(self.levels):
            bounds = [0, *np.cumsum(np.asarray(level.lengths)).tolist()]
            items = [items[start:end] for start, end in pairwise(bounds)]
        return list(items)
