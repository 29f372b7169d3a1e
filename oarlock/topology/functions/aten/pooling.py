"""Pooling over the last one, two or three axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.topology.functions.aten.convolution import per_axis
from oarlock.topology.functions.aten.promotion import is_inexact, long, widened
from oarlock.topology.functions.aten.registry import operator

Sizes = int | Sequence[int]


class _Windows(NamedTuple):
    """The arguments of `lax.reduce_window` after its function."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    base_dilation: None
    dilation: tuple[int, ...]


def _windows(
    x: Array, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> _Windows:
    ones = (1,) * (x.ndim - rank)
    size, stride, dilation = (ones + per_axis(it, rank) for it in (size, stride or size, dilation))
    padding = (0,) * len(ones) + per_axis(padding, rank)
    # With `ceil`, a last window that is cut short counts, if it starts before the padding does.
    pads = [
        (p, min(p + s - 1, d * (k - 1)) if ceil else p)
        for k, s, p, d in zip(size, stride, padding, dilation, strict=True)
    ]
    return _Windows(size, stride, tuple(pads), None, dilation)


def _positions(x: Array, rank: int) -> Array:
    """Each value's index in its flattened image."""
    image = x.shape[-rank:]
    return jnp.broadcast_to(jnp.arange(math.prod(image), dtype=long()).reshape(image), x.shape)


def _values_at(x: Array, places: Array, rank: int) -> Array:
    flat = [each.reshape(*x.shape[:-rank], math.prod(each.shape[-rank:])) for each in (x, places)]
    return jnp.take_along_axis(flat[0], flat[1], -1).reshape(places.shape)


def _lowest(x: Array) -> np.ndarray[tuple[()], np.dtype[np.generic]]:
    return np.array(-np.inf if is_inexact(x.dtype) else np.iinfo(x.dtype).min, x.dtype)


def _better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two values and their positions, the larger or the earlier one, or else the later NaN."""
    (a, i), (b, j) = first, second
    wins = jnp.where(jnp.isnan(a), ~jnp.isnan(b) | (i > j), (a > b) | ((a == b) & (i < j)))
    return jnp.where(wins, a, b), jnp.where(wins, i, j)


def _max_pool(
    rank: int,
    with_indices: bool,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array | tuple[Array, Array]:
    windows = _windows(self, rank, kernel_size, stride, padding, dilation, ceil_mode)
    # JAX has no gradient for the maximum of a dilated window.
    if not with_indices and max(windows.dilation) == 1:
        largest: Array = lax.reduce_window(self, _lowest(self), lax.max, *windows)
        return largest
    pairs = lax.stop_gradient(self), _positions(self, rank)
    start = _lowest(self), np.array(np.iinfo(long()).max, long())
    places = lax.reduce_window(pairs, start, _better, *windows)[1]
    values = _values_at(self, places, rank)
    return (values, places) if with_indices else values


def _avg_pool(
    rank: int,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    x, windows = widened(self), _windows(self, rank, kernel_size, stride, padding, 1, ceil_mode)
    total: Array = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *windows)
    count = jnp.full((1,) * x.ndim, divisor_override or 1)
    for axis in () if divisor_override else range(-rank, 0):
        pad = windows.padding[axis][0]
        starts = lax.broadcasted_iota(int, _only(total.shape, axis), x.ndim + axis)
        starts = starts * windows.stride[axis] - pad
        beyond = pad if count_include_pad else 0
        ends = jnp.minimum(starts + windows.size[axis], x.shape[axis] + beyond)
        count *= ends - jnp.maximum(starts, -beyond)
    return (total / count.astype(x.dtype)).astype(self.dtype)


def _only(shape: Sequence[int], axis: int) -> list[int]:
    return [size if at == axis % len(shape) else 1 for at, size in enumerate(shape)]


def _adaptive_windows(length: int, count: int) -> tuple[Array, Array]:
    """The [count, longest] positions of each window, its last repeated, and which are its own."""
    steps = jnp.arange(count)[:, None]
    starts, ends = steps * length // count, -(-(steps + 1) * length // count)
    places = starts + jnp.arange((length + count - 1) // count + 1)[None]
    return jnp.minimum(places, ends - 1), places < ends


def _adaptive_avg_pool(rank: int, self: Array, output_size: Sizes) -> Array:
    x = widened(self)
    for axis, count in enumerate(per_axis(output_size, rank), x.ndim - rank):
        length, after = x.shape[axis], x.shape[axis + 1 :]
        if count and length % count == 0:
            x = x.reshape(*x.shape[:axis], count, length // count, *after).mean(axis + 1)
        else:
            places, own = _adaptive_windows(length, count)
            own = own.reshape((1,) * axis + own.shape + (1,) * len(after))
            x = jnp.take(x, places, axis).mean(axis + 1, where=own)
    return x.astype(self.dtype)


def _adaptive_max_pool(rank: int, self: Array, output_size: Sizes) -> tuple[Array, Array]:
    x, places = lax.stop_gradient(self), _positions(self, rank)
    # The last axis goes first, so that of equal values the first in row-major order wins.
    for axis, count in reversed(list(enumerate(per_axis(output_size, rank), x.ndim - rank))):
        window = _adaptive_windows(x.shape[axis], count)[0]
        x, places = jnp.take(x, window, axis), jnp.take(places, window, axis)
        best = x.argmax(axis + 1, keepdims=True)
        x, places = (
            jnp.take_along_axis(it, best, axis + 1).squeeze(axis + 1) for it in (x, places)
        )
    return _values_at(self, places, rank), places


for _rank in (1, 2, 3):
    operator(f"max_pool{_rank}d", whole=True)(partial(_max_pool, _rank, False))
    operator(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank, True))
    operator(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    operator(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
operator("adaptive_avg_pool1d")(partial(_adaptive_avg_pool, 1))
