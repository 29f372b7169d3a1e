"""Looking rows up in a weight matrix, of which the step may supply only those in use."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from oarlock.topology.packing import SparseRows, poisoned


@dataclass(frozen=True)
class TableRows:
    """Some rows of a table, so that its gradient is no larger than they are.

    Attributes:
        values: The rows.
        numbers: Their places in the table, rising. Those from `height` on are padding.
    """

    values: jax.Array
    numbers: jax.Array
    height: int


Table = jax.Array | TableRows


def look_up(table: Table, ids: jax.Array) -> jax.Array:
    """The row of each id. As in Paddle, -1 gives zeros; any other id out of range gives NaN."""
    height = table.height if isinstance(table, TableRows) else len(table)
    return poisoned(_rows_or_zeros(table, ids), (ids >= -1) & (ids < height))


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
    if isinstance(table, TableRows):
        at = jnp.searchsorted(table.numbers, ids, method="scan_unrolled")
        found = (jnp.take(table.numbers, at, mode="clip") == ids) & (ids < table.height)
        table, ids = table.values, jnp.where(found, at, -1)
    return jnp.take(table, jnp.where(ids < 0, len(table), ids), axis=0, mode="fill", fill_value=0)
