"""Looking rows up in a weight matrix, of which the step may supply only those in use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.repeats import first_places
from oarlock.backend.device import is_exporting
from oarlock.backend.kernels.bags import SummedRows
from oarlock.topology.inputs.ragged import SparseRows, poisoned, resized


class Picked(NamedTuple):
    """Which rows of a table a batch reads.

    Attributes:
        numbers: Those rows, among padding that has the table's height.
        places: If only one data layer picks rows, where each of its ids stands in `numbers`.
        by_use: `numbers` are one data layer's ids as they come, so a row may be there many times.
            What is trained is then a change to the row for each use, which starts at zero.
        lengths: With `by_use`, the lengths of the ids' sequences, if the model reads only each
            sequence's sum. One change is then trained for all the uses in a sequence.
    """

    numbers: jax.Array
    places: jax.Array | None = None
    by_use: bool = False
    lengths: jax.Array | None = None


def pick(ids: Sequence[jax.Array], height: int) -> Picked:
    """Each row once, for the ids of some data layers."""
    joined = jnp.concatenate(ids)
    places = first_places(joined)
    numbers = jnp.where(places == jnp.arange(len(joined)), joined, height)
    return Picked(numbers, places if len(ids) == 1 else None)


@dataclass(frozen=True)
class TableRows:
    """The `picked` rows of a table, so that its gradient is no larger than they are."""

    values: jax.Array
    picked: Picked
    whole: jax.Array


Table = jax.Array | TableRows


def look_up(table: Table, ids: jax.Array) -> jax.Array:
    """The row of each id. As in Paddle, -1 gives zeros; any other id out of range gives NaN."""
    height = len(table.whole if isinstance(table, TableRows) else table)
    fine = (ids >= -1) & (ids < height)
    if isinstance(table, TableRows):
        # 0 / 0 is NaN. Choosing by `where` would keep XLA from vectorising the loop.
        return _rows_or_zeros(table, ids) + (0 / fine.astype(jnp.float32))[:, None]
    if is_exporting():
        # Other runtimes multiply far faster than they choose.
        factors = poisoned((ids >= 0).astype(table.dtype), fine)
        return jnp.take(table, ids, axis=0, mode="clip") * factors[:, None]
    return poisoned(_rows_or_zeros(table, ids), fine)


def sums_by_sequence(table: Table) -> jax.Array | None:
    """The sum of the rows that each sequence picks, if that is how the table is trained."""
    if not isinstance(table, TableRows) or (lengths := table.picked.lengths) is None:
        return None
    # An empty sequence changes no row, so its gradient, which may be infinite, must not count.
    changes = jnp.where((lengths > 0)[:, None], table.values, 0)
    (sums,) = SummedRows()(jax.lax.stop_gradient(table.whole), table.picked.numbers, lengths)
    return jnp.add(sums, changes)


def take_finite_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The row of each id, or zeros for one out of range. The table must be finite.

    With a product, XLA's loop on the CPU is vectorised, and over twice as quick as a plain copy.
    """
    inside = (ids >= 0) & (ids < len(table))
    return jnp.take(table, ids, axis=0, mode="clip") * inside.astype(table.dtype)[:, None]


def times(x: jax.Array | SparseRows, table: Table) -> jax.Array:
    """`x @ table` for [rows, ...] values. A sparse `x` is never made dense."""
    if isinstance(x, SparseRows):
        return sum_by_row(x, entry_products(x, table))
    assert not isinstance(table, TableRows)
    return x.reshape(len(x), len(table)) @ table


def entry_products(x: SparseRows, table: Table) -> jax.Array:
    """For each entry of `x`, its value times its column's row of `table`. Padding gives zeros."""
    return _rows_or_zeros(table, x.columns) * jnp.asarray(x.values)[:, None]


def sum_by_row(x: SparseRows, terms: jax.Array) -> jax.Array:
    """For each row of `x`, the sum of its entries' `terms`."""
    return jax.ops.segment_sum(terms, x.rows, x.count, indices_are_sorted=True)


def _rows_or_zeros(table: Table, ids: jax.Array) -> jax.Array:
    if not isinstance(table, TableRows):
        at = jnp.where(ids < 0, len(table), ids)
        return jnp.take(table, at, axis=0, mode="fill", fill_value=0)
    numbers, places, by_use, lengths = table.picked
    if lengths is not None:
        return take_finite_rows(table.whole, ids)
    if by_use:
        return take_finite_rows(table.whole, ids) + resized(table.values, len(ids))
    if places is None or len(places) != len(ids):
        places = first_places(jnp.concatenate([numbers, ids]))[len(numbers) :]
    found = (jnp.take(numbers, places, mode="clip") == ids) & (ids < len(table.whole))
    return take_finite_rows(table.values, jnp.where(found, places, -1))
