"""Sums of a table's rows by sequence, and their update, with no array of one row for each id."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from oarlock.backend.cpu.rows import row_at, with_row
from oarlock.backend.cpu.stages import one_kernel


def summed_rows(table: jax.Array, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    """For each sequence, the sum of its ids' rows. The ids must be in range. It has no gradient."""
    sums: jax.Array = _summed(lax.stop_gradient(table), ids, *_bounds(lengths))
    return sums


def added_to_rows(
    table: jax.Array, ids: jax.Array, lengths: jax.Array, changes: jax.Array
) -> jax.Array:
    """`table`, with each sequence's row of `changes` added to the row of each of its ids."""
    changed: jax.Array = _added(table, ids, *_bounds(lengths), changes)
    return changed


def _bounds(lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    return ends - lengths, ends


@one_kernel
def _summed(table: jax.Array, ids: jax.Array, starts: jax.Array, ends: jax.Array) -> jax.Array:
    def add(sums: jax.Array, sequence: jax.Array, id: jax.Array) -> jax.Array:
        return _with_added(sums, sequence, row_at(table, id))

    return _for_each_id(add, jnp.zeros((len(ends), table.shape[1]), table.dtype), ids, starts, ends)


@one_kernel
def _added(
    table: jax.Array, ids: jax.Array, starts: jax.Array, ends: jax.Array, changes: jax.Array
) -> jax.Array:
    def add(table: jax.Array, sequence: jax.Array, id: jax.Array) -> jax.Array:
        return _with_added(table, id, row_at(changes, sequence))

    return _for_each_id(add, table, ids, starts, ends)


def _for_each_id(
    change: Callable[..., jax.Array],
    array: jax.Array,
    ids: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
) -> jax.Array:
    def over_ids(sequence: jax.Array, array: jax.Array) -> Any:
        return lax.fori_loop(
            row_at(starts, sequence),
            row_at(ends, sequence),
            lambda at, array: change(array, sequence, row_at(ids, at)),
            array,
        )

    changed: jax.Array = lax.fori_loop(0, len(ends), over_ids, array)
    return changed


def _with_added(array: jax.Array, index: jax.Array, row: jax.Array) -> jax.Array:
    return with_row(array, index, row_at(array, index) + row)
