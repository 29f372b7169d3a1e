"""Sorting, ranks and searching. NaN is the largest value, and equal values keep their order."""

import jax.numpy as jnp
from jax import Array, lax

from oarlock.topology.functions.aten.promotion import is_inexact, long, promoted
from oarlock.topology.functions.aten.registry import operator


def _picked(x: Array, places: Array, dim: int) -> tuple[Array, Array]:
    return jnp.take_along_axis(x, places, dim, mode="promise_in_bounds"), places.astype(long())


@operator("sort", "sort.stable")
def sort(
    self: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    if not self.ndim:
        return self, jnp.zeros((), long())
    order = jnp.argsort(lax.stop_gradient(self), dim, stable=True, descending=descending)
    return _picked(self, order, dim)


@operator("topk")
def topk(
    self: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    if not self.ndim:
        return sort(self)
    keys = lax.stop_gradient(self)
    if is_inexact(keys.dtype):
        # XLA orders a NaN by its sign.
        keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)
    if not largest:
        keys = -keys if is_inexact(keys.dtype) else ~keys
    places = lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1]
    return _picked(self, jnp.moveaxis(places, -1, dim), dim)


@operator("kthvalue")
def kthvalue(self: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    values, places = sort(self, dim)
    if not self.ndim:
        return values, places
    return lax.index_in_dim(values, k - 1, dim, keepdim), lax.index_in_dim(
        places, k - 1, dim, keepdim
    )


@operator("median.dim")
def median_along(self: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    if not self.ndim:
        return sort(self)
    is_nan = jnp.isnan(self)
    middle = kthvalue(self, (self.shape[dim] + 1) // 2, dim, keepdim=True)[1]
    places = jnp.where(is_nan.any(dim, keepdims=True), is_nan.argmax(dim, keepdims=True), middle)
    values, places = _picked(self, places, dim)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


@operator("median")
def median(self: Array) -> Array:
    value = median_along(lax.stop_gradient(self).ravel(), 0)[0]
    # Equal values share the gradient, as those of a maximum do.
    lowest = -jnp.inf if is_inexact(self.dtype) else value
    return jnp.where((self == value) | jnp.isnan(self), self, lowest).max()


@operator("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sorted_sequence: Array,
    self: Array,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        sorted_sequence = jnp.take_along_axis(sorted_sequence, sorter, -1)
    dtype = promoted(sorted_sequence, self)[0].dtype

    def search(bounds: Array, values: Array) -> Array:
        return jnp.searchsorted(bounds, values, side="right" if right else side or "left")

    if sorted_sequence.ndim > 1:
        search = jnp.vectorize(search, signature="(n),(m)->(m)")
    places = search(sorted_sequence.astype(dtype), jnp.asarray(self, dtype))
    return places.astype(jnp.int32 if out_int32 else long())


@operator("bucketize.Tensor", "bucketize.Scalar")
def bucketize(
    self: Array, boundaries: Array, *, out_int32: bool = False, right: bool = False
) -> Array:
    return searchsorted(boundaries, self, out_int32=out_int32, right=right)


@operator("histc")
def histc(self: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    x = lax.stop_gradient(self).ravel()
    low, high = (x.min(), x.max()) if min == max and x.size else (min, max)
    low, high = low - (low == high) * 1, high + (low == high) * 1
    places = jnp.minimum(((x - low) * bins / (high - low)).astype(long()), bins - 1)
    inside = ((x >= low) & (x <= high)).astype(long())
    return jnp.zeros(bins, long()).at[places].add(inside).astype(self.dtype)
