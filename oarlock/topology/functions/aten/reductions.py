"""Sums, extremes, moments and norms along axes, and their running forms."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from oarlock.topology.functions.aten.arithmetic import abs_, sub
from oarlock.topology.functions.aten.promotion import (
    cast,
    held_as,
    in_float32,
    is_inexact,
    long,
    widened,
)
from oarlock.topology.functions.aten.registry import operator

Dims = int | Sequence[int] | None


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dims mean all of them, and a 0-d tensor takes the dim 0 or -1."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(each % x.ndim for each in dims) if dims and x.ndim else tuple(range(x.ndim))


def _accumulated(x: Array, dtype: DTypeLike | None) -> Array:
    return cast(x, (x.dtype if is_inexact(x.dtype) else long()) if dtype is None else dtype)


def _total(
    function: Callable[..., Array],
    self: Array,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    x = _accumulated(self, dtype)
    return function(widened(x), axes_of(x, dim), keepdims=keepdim).astype(x.dtype)


operator("sum.dim_IntList", "sum")(partial(_total, jnp.sum))
operator("mean", "mean.dim")(partial(_total, jnp.mean))
operator("prod", "prod.dim_int")(partial(_total, jnp.prod))


def _running(
    function: Callable[..., Array], self: Array, dim: int, *, dtype: DTypeLike | None = None
) -> Array:
    x = _accumulated(self, dtype)
    return function(widened(x), dim).astype(x.dtype) if x.ndim else x


operator("cumsum")(partial(_running, jnp.cumsum))
operator("cumprod")(partial(_running, jnp.cumprod))
operator("logcumsumexp")(partial(_running, lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim)))


@operator("amax", "max")
def amax(self: Array, dim: Dims = (), keepdim: bool = False) -> Array:
    return jnp.max(self, axes_of(self, dim), keepdims=keepdim)


@operator("amin", "min")
def amin(self: Array, dim: Dims = (), keepdim: bool = False) -> Array:
    return jnp.min(self, axes_of(self, dim), keepdims=keepdim)


@operator("any", "any.dim", "any.dims")
def any_(self: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    # Here alone, an empty list means no axis.
    axes = () if isinstance(dim, Sequence) and not dim else axes_of(self, dim)
    found = jnp.any(self != 0, axes, keepdims=keepdim)
    return found.astype(jnp.uint8) if self.dtype == jnp.uint8 else found


def _place_of(
    function: Callable[..., Array], self: Array, dim: int | None = None, keepdim: bool = False
) -> Array:
    return function(self, dim if self.ndim else None, keepdims=keepdim).astype(long())


def _extreme(
    function: Callable[..., Array], self: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    """Of equal values, the first alone gets the gradient."""
    places = _place_of(function, self, dim, keepdim=True)
    if not self.ndim:
        return self, places
    values = jnp.take_along_axis(self, places, dim, mode="promise_in_bounds")
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


operator("argmax")(partial(_place_of, jnp.argmax))
operator("argmin")(partial(_place_of, jnp.argmin))
operator("max.dim")(partial(_extreme, jnp.argmax))
operator("min.dim")(partial(_extreme, jnp.argmin))


def _running_extreme(function: Callable[..., Array], self: Array, dim: int) -> tuple[Array, Array]:
    if not self.ndim:
        return self, jnp.zeros((), long())
    axis = dim % self.ndim
    leads = (self == function(lax.stop_gradient(self), axis)) | jnp.isnan(self)
    places = lax.cummax(jnp.where(leads, lax.broadcasted_iota(long(), self.shape, axis), 0), axis)
    return jnp.take_along_axis(self, places, axis), places


operator("cummax")(partial(_running_extreme, lax.cummax))
operator("cummin")(partial(_running_extreme, lax.cummin))


@operator("var.correction")
def var(
    self: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    x, axes = widened(self), axes_of(self, dim)
    centred = x - x.mean(axes, keepdims=True)
    squares = (centred * centred.conj()).real.sum(axes, keepdims=keepdim)
    count = cast(math.prod(x.shape[each] for each in axes), squares.dtype)
    freedom = jnp.maximum(count - (1 if correction is None else correction), 0)
    return (squares / freedom).astype(self.real.dtype)


@operator("var.dim")
def var_dim(self: Array, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> Array:
    return var(self, dim, correction=int(unbiased), keepdim=keepdim)


@operator("var_mean.correction")
def var_mean(
    self: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    variance = var(self, dim, correction=correction, keepdim=keepdim)
    return variance, _total(jnp.mean, self, dim, keepdim)


def _root(x: Array, order: float) -> Array:
    """Its gradient at 0 is 0, as that of torch's norms is."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0.0**order if order > 0 else jnp.inf, safe ** (1 / order))


@operator("std.correction", whole=True)
def std(
    self: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    variance = var(widened(self), dim, correction=correction, keepdim=keepdim)
    return _root(variance, 2).astype(self.real.dtype)


@operator("std_mean.correction", whole=True)
def std_mean(
    self: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    deviation = std(self, dim, correction=correction, keepdim=keepdim)
    return deviation, _total(jnp.mean, self, dim, keepdim)


@operator("linalg_vector_norm", whole=True)
def vector_norm(
    self: Array,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    self = self if dtype is None else self.astype(held_as(dtype))
    x, axes = abs_(widened(self)), axes_of(self, dim)
    if ord == 0:
        norm = jnp.sum(x != 0, axes, keepdims=keepdim)
    elif ord == math.inf:
        norm = x.max(axes, keepdims=keepdim, initial=None if x.size else 0)
    elif ord == -math.inf:
        norm = x.min(axes, keepdims=keepdim)
    else:
        powers = x * x if ord == 2 else _root(x, 1 / ord)
        norm = _root(powers.sum(axes, keepdims=keepdim), ord)
    return norm.astype(self.real.dtype)


@operator("logsumexp", whole=True)
@in_float32
def logsumexp(self: Array, dim: Dims, keepdim: bool = False) -> Array:
    return jax.nn.logsumexp(self, axes_of(self, dim), keepdims=keepdim)


@operator("_cdist_forward")
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None = None) -> Array:
    rank = max(x1.ndim, x2.ndim)
    first, second = (lax.broadcast_to_rank(each, rank) for each in (x1, x2))
    return vector_norm(first[..., :, None, :] - second[..., None, :, :], p, -1)


@operator("dist")
def dist(self: Array, other: Array, p: float = 2) -> Array:
    return vector_norm(sub(self, other), p)


@operator("_pdist_forward")
def pdist(self: Array, p: float = 2.0) -> Array:
    first, second = jnp.triu_indices(self.shape[0], 1)
    return vector_norm(self[first] - self[second], p, -1)
