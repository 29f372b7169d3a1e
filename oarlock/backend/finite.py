"""Checking that arrays are finite, in few kernels and few passes over them.

It takes isfinite, since XLA's maximum can drop a NaN.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import is_split
from oarlock.backend.device import is_cpu

# Any sum of finite numbers times this is finite.
_SHRINK = 2.0**-100
_LARGE = 1 << 12


def all_finite(arrays: Sequence[Any]) -> jax.Array:
    """Whether every value is finite. Arrays of integers, booleans and keys always are."""
    inexact = [each for each in map(jnp.asarray, arrays) if jnp.issubdtype(each.dtype, jnp.inexact)]
    if not inexact or is_split(*inexact):
        return jnp.array([jnp.isfinite(_by_row(each)).all() for each in inexact], bool).all()
    # They share one reduction, since each would be a few more kernels to compile and to start.
    return jnp.isfinite(jnp.concatenate([_shortened(each) for each in inexact])).all()


def row_sums(matrix: jax.Array, factor: float | None = None) -> jax.Array:
    """Each row's sum times `factor`. With none, it is finite exactly if the row is.

    On the CPU a product is several times as quick as any other reduction.
    """
    return matrix @ jnp.full(matrix.shape[1], factor or _SHRINK, jnp.float32)


def tables_finite(arrays: Any) -> jax.Array:
    """For a pytree of arrays of one shape, in one pass over them.

    XLA writes the flags out before it reduces them, so each covers a value of every quarter.
    """
    leaves = jax.tree.leaves(arrays)
    height = len(leaves[0])
    quarter = -(-height // 4)
    starts = [min(at * quarter, height - quarter) for at in range(4)]
    flags = (jnp.isfinite(each[start : start + quarter]) for each in leaves for start in starts)
    return reduce(jnp.logical_and, flags).all()


def _by_row(array: jax.Array) -> jax.Array:
    """The CPU would write out a flag for every value of a matrix."""
    is_matrix = array.ndim == 2 and array.dtype == jnp.float32
    return row_sums(array) if is_matrix and is_cpu() else array


def _shortened(array: jax.Array) -> jax.Array:
    """A short float32 vector that is finite if `array` is, and only then."""
    if array.dtype == jnp.float32:
        if array.size < _LARGE:
            return array.ravel()
        if 1 < len(array) < array.size and is_cpu():
            return _shortened(row_sums(array.reshape(len(array), -1)))
    return jnp.where(jnp.isfinite(array).all(), jnp.zeros(1, jnp.float32), jnp.nan)
