"""Reading and writing a few rows of arrays, as recurrent layers do in their loops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from oarlock.backend.cpu.stages import is_on_one_cpu, one_kernel


def row_at(array: jax.Array, index: jax.Array) -> Any:
    """`array[index]` as a slice, which `one_kernel` can hold. The index is not negative."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_row(array: jax.Array, index: jax.Array, row: jax.Array) -> jax.Array:
    """`array` with `row` at `index`, likewise."""
    changed: jax.Array = lax.dynamic_update_index_in_dim(
        array, row, index, 0, allow_negative_indices=False
    )
    return changed


def rows_or_zeros(arrays: Any, rows: jax.Array) -> Any:
    """Those rows of each array of a pytree. No number is negative, and one too large gives zeros.

    On the CPU, XLA's gather moves one value at a time, so there each row is copied as a slice.
    """
    pick = _by_slices if is_on_one_cpu(rows, *jax.tree.leaves(arrays)) else _by_gather
    return jax.tree.map(lambda array: (pick if array.size else _by_gather)(array, rows), arrays)


def _by_gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, mode="fill", fill_value=0)


@custom_vmap
@one_kernel
def _by_slices(array: jax.Array, rows: jax.Array) -> jax.Array:
    def copy(at: jax.Array, picked: jax.Array) -> jax.Array:
        number = row_at(rows, at)
        return with_row(picked, at, jnp.where(number < len(array), row_at(array, number), 0))

    start = jnp.zeros((len(rows), *array.shape[1:]), array.dtype)
    picked: jax.Array = lax.fori_loop(0, len(rows), copy, start)
    return picked


@_by_slices.def_vmap
def _mapped(_: int, batched: list[bool], *arguments: jax.Array) -> tuple[jax.Array, bool]:
    """Mapped, the slices would become scatters, which one kernel cannot hold."""
    if not any(batched):
        return _by_gather(*arguments), False
    return jax.vmap(_by_gather, [0 if each else None for each in batched])(*arguments), True
