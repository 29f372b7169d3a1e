"""Torch's rules for dtypes, on JAX arrays."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oarlock.base.errors import ConfigError

Scalar = Any
"""A Python number, a symbolic dimension, or an array that was computed from dimensions."""

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_INT64 = np.iinfo(np.int64)


def held_as(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype that JAX uses for `dtype`: 32 bits for 64, unless x64 is on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def long() -> np.dtype[Any]:
    """The dtype of indices and counts."""
    return held_as(np.int64)


def is_inexact(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float or a complex number."""
    return jnp.issubdtype(dtype, jnp.inexact)


def is_number(value: object) -> bool:
    """Whether `value` is known while tracing, as an array or a symbolic dimension is not."""
    return isinstance(value, int | float | complex | np.number)


def _kind(dtype: DTypeLike) -> int:
    return next(at for at, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def _dtype_and_rank(value: Scalar) -> tuple[np.dtype[Any], int]:
    if isinstance(value, Array | np.ndarray):
        return value.dtype, 2 if value.ndim else 1
    defaults = {bool: np.bool_, float: np.float32, complex: np.complex64}
    return held_as(defaults.get(type(value), np.int64)), 0


def result_type(*values: Scalar) -> np.dtype[Any]:
    """As `torch.result_type`: scalars and 0-d tensors count only where their kind is higher."""
    known = [_dtype_and_rank(each) for each in values if each is not None]
    kind, rank = max((_kind(dtype), rank) for dtype, rank in known)
    deciding = [dtype for dtype, its in known if its > rank or (its, _kind(dtype)) == (rank, kind)]
    return held_as(reduce(jnp.promote_types, deciding))


def cast(value: Scalar, dtype: DTypeLike, *, saturate: bool = False) -> Array:
    """A tensor or a scalar as an array of `dtype`.

    Where JAX narrows 64 bits, their extremes become those of 32 bits, since they mean "no limit".
    With `saturate` so does any integer beyond them, as suits a bound.
    """
    held = held_as(dtype)
    if not is_number(value):
        return jnp.asarray(value).astype(held)
    if held == np.int32 and isinstance(value, int) and not -(2**31) <= value < 2**31:
        if not saturate and _INT64.min + 1 < value < _INT64.max - 1:
            raise ConfigError(
                f"The constant {value} needs 64 bits, but JAX holds integers in 32. "
                "Set the environment variable JAX_ENABLE_X64=1."
            )
        value = min(max(value, -(2**31)), 2**31 - 1)
    if held == np.float32 and held != dtype and np.isfinite(value):
        value = np.clip(np.float64(value), np.finfo(np.float32).min, np.finfo(np.float32).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return jnp.asarray(np.asarray(value).astype(held))


def promoted(*values: Scalar, saturate: bool = False) -> list[Array]:
    """The values in their common dtype, with as many axes each."""
    dtype = result_type(*values)
    return aligned(*(cast(each, dtype, saturate=saturate) for each in values))


def aligned(*arrays: Array) -> list[Array]:
    """Each array but a 0-d one gets leading axes, so that JAX need not promote ranks."""
    rank = max(each.ndim for each in arrays)
    return [jax.lax.broadcast_to_rank(each, rank) if each.ndim else each for each in arrays]


def wide(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype that torch computes in: float32 for the smaller floats."""
    return np.dtype(jnp.promote_types(dtype, np.float32) if is_inexact(dtype) else dtype)


def widened(x: Array) -> Array:
    """`x` in the dtype that torch computes in."""
    return x.astype(wide(x.dtype))


def elementwise(function: Callable[..., Array], *values: Scalar, floats: bool = False) -> Array:
    """`function` of promoted values, rounded once. With `floats`, integers become float32."""
    dtype = result_type(*values, 1.0 if floats else None)
    return function(*aligned(*(cast(each, wide(dtype)) for each in values))).astype(dtype)


def in_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute a function of a tensor and of settings in at least float32, and round once."""

    @wraps(function)
    def call(self: Array, *settings: Any, **named: Any) -> Array:
        return elementwise(lambda x: function(x, *settings, **named), self, floats=True)

    return call
