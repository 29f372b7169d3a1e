"""Reading and writing at indices that are tensors.

Torch raises for an index out of range, which compiled code cannot do. Here the values read, or the
whole tensor written, become NaN, so that the run stops. Integers become their most negative value,
which is out of range in turn.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten.creation import fitted
from oarlock.topology.functions.aten.promotion import Scalar, is_inexact, long, widened
from oarlock.topology.functions.aten.registry import operator

Index = tuple[Any, ...]


def spoiled_unless(valid: Array, x: Array) -> Array:
    """`x`, or where it is not `valid` what an index out of range gives."""
    if x.dtype == bool:
        return x
    return jnp.where(valid, x, jnp.nan if is_inexact(x.dtype) else np.iinfo(x.dtype).min)


def _along(x: Array, dim: int, index: Array) -> Index:
    return (slice(None),) * (dim % x.ndim) + (index,)


def rows_at(x: Array, dim: int, index: Array) -> Array:
    """`jnp.take`, for which a negative index is out of range too."""
    return x.at[_along(x, dim, index)].get(mode="fill", wrap_negative_indices=False)


@operator("index_select")
def index_select(self: Array, dim: int, index: Array) -> Array:
    picked = rows_at(jnp.atleast_1d(self), dim, index.ravel())
    return picked if self.ndim else picked.reshape(())


@operator("gather")
def gather(self: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, self.dtype)
    x, places = jnp.atleast_1d(self, index)
    sizes = list(places.shape)
    sizes[dim] = x.shape[dim]
    places = jnp.where(places < 0, x.shape[dim], places)
    return jnp.take_along_axis(_corner(x, sizes), places, dim, mode="fill").reshape(index.shape)


def _corner(x: Array, sizes: Sequence[int]) -> Array:
    return x if x.shape == tuple(sizes) else lax.slice(x, [0] * x.ndim, sizes)


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def _as_numpy_does(indices: Sequence[Array | None]) -> Index:
    if any(map(_is_mask, indices)):
        raise ConfigError(
            "Indexing by a mask gives a shape that depends on the data, which JAX cannot compile. "
            "Keep the shape, with torch.where or masked_fill."
        )
    return tuple(slice(None) if each is None else each for each in indices)


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(self: Array, indices: Sequence[Array | None]) -> Array:
    return self.at[_as_numpy_does(indices)].get(mode="fill")


@operator("index_put", "_unsafe_index_put")
def index_put(
    self: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_by_mask(self, *given[0], values, accumulate)
    places = _as_numpy_does(indices)
    values = fitted(values, self.dtype, jax.eval_shape(lambda: self[places]).shape)
    inside = [((each >= -self.shape[at]) & (each < self.shape[at])).all() for at, each in given]
    result = _written(self, places, values, "sum" if accumulate else None)
    return spoiled_unless(reduce(jnp.logical_and, inside), result)


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    mask = mask.astype(bool)
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    values = lax.broadcast_to_rank(values.astype(x.dtype), len(before) + 1 + len(after))
    values = values.reshape(values.shape[-len(before) - 1 - len(after) :])
    if values.shape[axis] == 1:
        values = jnp.expand_dims(values, range(axis, axis + mask.ndim)).squeeze(axis + mask.ndim)
    else:
        values = _in_turn(values, axis, mask)
    mask = mask.reshape((1,) * len(before) + mask.shape + (1,) * len(after))
    return jnp.where(mask, x + values if accumulate else values, x)


def _in_turn(source: Array, axis: int, mask: Array) -> Array:
    """The entries of `source`, one for each true place of `mask`."""
    if not source.shape[axis]:
        source = jnp.zeros((*source.shape[:axis], 1, *source.shape[axis + 1 :]), source.dtype)
    turns = jnp.cumsum(mask.ravel(), dtype=long()).reshape(mask.shape) - 1
    return rows_at(source, axis, turns)


@operator("masked_scatter")
def masked_scatter(self: Array, mask: Array, source: Array) -> Array:
    self, mask = jnp.broadcast_arrays(self, mask)
    return jnp.where(mask, _in_turn(source.ravel(), 0, mask), self)


def _written(x: Array, places: Index, values: Array, how: str | None) -> Array:
    at = x.at[places]
    if how is None:
        # Declared unique, each of several values for one place gets the gradient, as in torch.
        return at.set(values, unique_indices=True)
    if how == "amax" or (x.dtype == bool and how in ("sum", "mean")):
        return at.max(values)
    if how == "amin" or x.dtype == bool:
        return at.min(values)
    if how == "prod":
        return _multiplied(x, places, values) if is_inexact(x.dtype) else at.multiply(values)
    return widened(x).at[places].add(widened(values)).astype(x.dtype)


def _multiplied(x: Array, places: Index, values: Array) -> Array:
    """JAX has no gradient for factors that share a place, so this adds terms that are 0 for it."""
    is_zero, fixed = values == 0, lax.stop_gradient(values)
    factors = jnp.where(is_zero, 1, fixed)
    others = jnp.ones_like(x).at[places].multiply(factors)
    zeros = jnp.zeros(x.shape, long()).at[places].add(is_zero.astype(long()))
    change = jnp.where(zeros[places] == is_zero, (values - fixed) / factors, 0)
    return x * others * ((zeros == 0) + jnp.zeros_like(x).at[places].add(change))


def _reduced(x: Array, places: Index, values: Array, how: str | None, include_self: bool) -> Array:
    if not include_self:
        is_float = is_inexact(x.dtype) or x.dtype == bool
        least = (0 if x.dtype == bool else -jnp.inf) if is_float else np.iinfo(x.dtype).min
        most = jnp.inf if is_float else np.iinfo(x.dtype).max
        neutral = {"prod": 1, "amax": least, "amin": most}.get(how or "", 0)
        x = _written(x, places, fitted(neutral, x.dtype, values.shape), None)
    x = _written(x, places, values, how)
    if how != "mean":
        return x
    counts = jnp.maximum(jnp.full(x.shape, int(include_self)).at[places].add(1), 1)
    return (widened(x) / counts if is_inexact(x.dtype) else x // counts).astype(x.dtype)


def _all_inside(index: Array, size: int) -> Array:
    return ((index >= 0) & (index < size)).all()


@operator("scatter_reduce.two")
def scatter_reduce(
    self: Array,
    dim: int,
    index: Array,
    src: Scalar,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return self
    x, index = jnp.atleast_1d(self, index)
    values = _corner(src, index.shape) if getattr(src, "ndim", 0) else src
    places = [lax.broadcasted_iota(index.dtype, index.shape, at) for at in range(index.ndim)]
    places[dim] = index
    result = _reduced(x, tuple(places), fitted(values, x.dtype, index.shape), reduce, include_self)
    return spoiled_unless(_all_inside(index, x.shape[dim]), result).reshape(self.shape)


@operator("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    self: Array, dim: int, index: Array, src: Scalar, *, reduce: str | None = None
) -> Array:
    return scatter_reduce(
        self, dim, index, src, {"add": "sum", "multiply": "prod"}.get(reduce or "")
    )


@operator("scatter_add")
def scatter_add(self: Array, dim: int, index: Array, src: Array) -> Array:
    return scatter_reduce(self, dim, index, src, "sum")


@operator("index_reduce")
def index_reduce(
    self: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    x, index, source = jnp.atleast_1d(self, index, source)
    result = _reduced(x, _along(x, dim, index), source, reduce, include_self)
    return spoiled_unless(_all_inside(index, x.shape[dim]), result).reshape(self.shape)


@operator("index_fill.int_Tensor", whole=True)
def index_fill(self: Array, dim: int, index: Array, value: Array) -> Array:
    """Decomposed, it would count the gradient of `value` twice for an index that comes twice."""
    x = jnp.atleast_1d(self)
    mask = jnp.zeros(x.shape, bool).at[_along(x, dim, index)].set(True)
    inside = _all_inside(jnp.where(index < 0, ~index, index), x.shape[dim])
    return spoiled_unless(inside, jnp.where(mask, value.astype(x.dtype), x)).reshape(self.shape)


@operator("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, *, output_size: int | None = None) -> Array:
    if output_size is None:
        raise ConfigError(
            "repeat_interleave with a tensor of counts gives a shape that depends on the data, "
            "which JAX cannot compile. Pass its output_size."
        )
    ends = jnp.cumsum(repeats)
    return jnp.searchsorted(ends, jnp.arange(output_size), side="right").astype(repeats.dtype)
