"""New tensors, copies and casts."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten.promotion import (
    Scalar,
    cast,
    held_as,
    is_inexact,
    is_number,
    result_type,
    wide,
)
from oarlock.topology.functions.aten.registry import operator

# Decomposed, it is an alias, through which the gradient would flow.
operator("detach", "detach_copy", whole=True)(lax.stop_gradient)


@operator("alias", "clone", "lift_fresh_copy")
def same(self: Array, **_: Any) -> Array:
    return self


@operator("_to_copy")
def to(self: Array, *, dtype: DTypeLike | None = None, **_: Any) -> Array:
    if dtype is None:
        return self
    if jnp.iscomplexobj(self) and not jnp.issubdtype(dtype, jnp.complexfloating):
        self = self != 0 if dtype == np.bool_ else self.real
    if (
        is_inexact(self.dtype)
        and jnp.issubdtype(dtype, jnp.integer)
        and held_as(dtype).itemsize < 4
    ):
        # Torch wraps around, where XLA would saturate.
        self = self.astype(np.int32)
    return cast(self, dtype)


@operator("copy")
def copy(self: Array, src: Scalar, non_blocking: bool = False) -> Array:
    return fitted(src, self.dtype, self.shape)


def fitted(value: Scalar, dtype: DTypeLike, shape: Sequence[int]) -> Array:
    """`value` as torch assigns it to a tensor: cast, less spare leading axes, and broadcast."""
    x = to(value, dtype=dtype) if isinstance(value, Array) else cast(value, dtype)
    return jnp.broadcast_to(x.reshape(x.shape[max(x.ndim - len(shape), 0) :]), shape)


@operator("full")
def full(
    size: Sequence[int], fill_value: Scalar, *, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    return fitted(fill_value, result_type(fill_value) if dtype is None else dtype, size)


@operator("full_like")
def full_like(
    self: Array, fill_value: Scalar, *, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    return fitted(fill_value, self.dtype if dtype is None else dtype, self.shape)


@operator("fill.Scalar", "fill.Tensor")
def fill(self: Array, value: Scalar) -> Array:
    return full_like(self, value)


@operator("scalar_tensor")
def scalar_tensor(s: Scalar, *, dtype: DTypeLike | None = None, **_: Any) -> Array:
    return cast(s, np.float32 if dtype is None else dtype)


@operator("empty.memory_format", "empty_strided", "empty_permuted")
def empty(size: Sequence[int], *layout: Any, dtype: DTypeLike | None = None, **_: Any) -> Array:
    return full(size, 0.0, dtype=dtype)


@operator("new_empty_strided")
def new_empty(
    self: Array, size: Sequence[int], stride: Any, *, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    return full(size, 0, dtype=self.dtype if dtype is None else dtype)


@operator("arange.start_step")
def arange(
    start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: DTypeLike | None = None, **_: Any
) -> Array:
    held = result_type(start, end, step) if dtype is None else held_as(dtype)
    bounds = start, end, step
    if is_inexact(held) and all(map(is_number, bounds)):
        # Torch computes these in float64.
        count = math.ceil((end - start) / step)
        return jnp.asarray((start + float(step) * np.arange(count)).astype(held))
    is_fraction = is_inexact(held) and any(is_number(each) and each % 1 for each in bounds)
    if is_fraction or any(isinstance(each, Array) for each in bounds):
        raise ConfigError("The length of an arange must follow from sizes by integer arithmetic.")
    start, end, step = (int(each) if is_number(each) else each for each in bounds)
    counted = lax.iota(wide(held), -((start - end) // step))
    return (cast(start, counted.dtype) + cast(step, counted.dtype) * counted).astype(held)
