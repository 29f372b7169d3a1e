"""Resizing images, and reading them at the points of a grid."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.topology.functions.aten.promotion import is_inexact, wide, widened
from oarlock.topology.functions.aten.registry import operator

Taps = list[tuple[Any, Any]]
"""The places that are read along one axis, each with its weights, in NumPy's arrays or JAX's."""

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _numpy_for(x: Any) -> Any:
    return jnp if isinstance(x, Array) else np


def _cubic(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return _numpy_for(distance).where(distance <= 1, near, far * (distance < 2))


def _linear_taps(source: Any) -> Taps:
    first = _numpy_for(source).floor(source)
    return [(first, 1 - (source - first)), (first + 1, source - first)]


def _cubic_taps(source: Any) -> Taps:
    first = _numpy_for(source).floor(source)
    part = source - first
    distances = (part + 1, part, 1 - part, 2 - part)
    return [(first + at, _cubic(each, -0.75)) for at, each in enumerate(distances, -1)]


def _taps(mode: str, steps: Any, scale: Any, length: Any, align_corners: bool) -> Taps:
    """`steps` count the result's pixels, and `scale` is how far apart they lie in the source."""
    xp = _numpy_for(steps)
    if "nearest" in mode:
        return [(xp.floor((steps + 0.5 * (mode == "nearest_exact")) * scale), None)]
    source = steps * scale if align_corners else (steps + 0.5) * scale - 0.5
    if mode == "linear":
        return _linear_taps(xp.maximum(source, 0))
    if mode == "cubic":
        return _cubic_taps(source)
    # With antialiasing, the filter is stretched as far as the image shrinks.
    stretch, centres = xp.maximum(scale, 1), (steps + 0.5) * scale
    reach = (1 if mode == "linear_aa" else 2) * stretch
    taps = []
    for at in range(2 * math.ceil(reach) + 1):
        places = xp.maximum(xp.trunc(centres - reach + 0.5), 0) + at
        distance = xp.abs(places - centres + 0.5) / stretch
        weights = xp.maximum(1 - distance, 0) if mode == "linear_aa" else _cubic(distance, -0.5)
        taps.append((places, weights * (places < length)))
    total = sum(weights for _, weights in taps)
    return [(places, weights / xp.where(total == 0, 1, total)) for places, weights in taps]


def _resized_axis(
    x: Array, axis: int, size: int, mode: str, align_corners: bool, factor: float | None
) -> Array:
    length = x.shape[axis]
    if size == length and (factor in (None, 1) or mode == "linear"):
        return x
    # XLA may regroup arithmetic, which would move a pixel that lies on a boundary.
    xp: Any = np if isinstance(size, int) and isinstance(length, int) else jnp
    dtype = wide(jnp.result_type(x, np.float32))
    old, new = xp.asarray(length).astype(dtype), xp.asarray(size).astype(dtype)
    if align_corners:
        scale = (old - 1) / xp.maximum(new - 1, 1) * (new > 1)
    else:
        scale = xp.asarray(1 / factor, dtype) if factor else old / new
    terms: list[Array] = []
    for places, weights in _taps(mode, xp.arange(size, dtype=dtype), scale, old, align_corners):
        term = jnp.take(x, xp.clip(places, 0, old - 1).astype(np.int32), axis, mode="clip")
        if weights is not None:
            term *= weights.reshape([size if at == axis else 1 for at in range(x.ndim)])
        terms.append(term)
    return reduce(jnp.add, terms)


def _resized(
    mode: str,
    input: Array,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Sequence[float | None] | None,
) -> Array:
    factors = scale_factors or [None] * (input.ndim - 2)
    x = input if "nearest" in mode else input.astype(jnp.result_type(input, np.float32))
    for axis, factor in reversed(list(enumerate(factors, 2))):
        size = output_size[axis - 2] if output_size else _times(x.shape[axis], factor or 1)
        x = _resized_axis(x, axis, size, mode, align_corners, factor)
    if not is_inexact(input.dtype) and "nearest" not in mode:
        x = jnp.clip(jnp.floor(x + 0.5), 0, 255)
    return x.astype(input.dtype)


def _times(length: int, factor: float) -> int:
    if isinstance(length, int):
        return int(length * factor)
    above, below = float(factor).as_integer_ratio()
    return length * above // below


def _nearest(
    mode: str,
    input: Array,
    output_size: Sequence[int] | None,
    scale_factors: Sequence[float] | None,
) -> Array:
    return _resized(mode, input, output_size, False, scale_factors)


def _antialiased(
    mode: str,
    self: Array,
    output_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Array:
    return _resized(mode, self, output_size, align_corners, [scales_h, scales_w])


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    operator(f"upsample_{_name}{_rank}d.vec", whole=True)(partial(_resized, "linear"))
    operator(f"upsample_nearest{_rank}d.vec", whole=True)(partial(_nearest, "nearest"))
    operator(f"_upsample_nearest_exact{_rank}d.vec", whole=True)(partial(_nearest, "nearest_exact"))
operator("upsample_bicubic2d.vec", whole=True)(partial(_resized, "cubic"))
for _name in ("linear", "cubic"):
    operator(f"_upsample_bi{_name}2d_aa.vec", whole=True)(partial(_resized, f"{_name}_aa"))
    operator(f"_upsample_bi{_name}2d_aa")(partial(_antialiased, f"{_name}_aa"))


def _brought_inside(places: Array, length: int, padding_mode: int, align_corners: bool) -> Array:
    if padding_mode == _ZEROS:
        return places
    last = jnp.asarray(length - 1).astype(places.dtype)
    if padding_mode == _REFLECTION:
        low, span = (0.0, jnp.maximum(last, 1)) if align_corners else (-0.5, last + 1)
        turned = jnp.abs(places - low) % (2 * span)
        places = jnp.where(turned < span, turned, 2 * span - turned) + low
    return jnp.where(places <= 0, 0, jnp.where(places >= last, last, places))


@operator("grid_sampler_2d", "grid_sampler_3d", whole=True)
def grid_sampler(
    input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    axes: list[Taps] = []
    for at, length in enumerate(input.shape[2:], 1):
        inside: Callable[[Array], Array] = partial(
            _brought_inside, length=length, padding_mode=padding_mode, align_corners=align_corners
        )
        unit = widened(grid[..., -at]) + 1
        source = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if interpolation_mode == _CUBIC:
            axes.append([(inside(places), weights) for places, weights in _cubic_taps(source)])
        elif interpolation_mode == _LINEAR:
            axes.append(_linear_taps(inside(source)))
        else:
            axes.append([(jnp.round(inside(source)), jnp.ones_like(source))])

    def read(image: Array, *places: Array) -> Array:
        return image.at[:, *places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    terms: list[Array] = []
    for corner in product(*axes):
        places = (lax.stop_gradient(each).astype(np.int32) for each, _ in corner)
        weight = reduce(jnp.multiply, (weights for _, weights in corner))
        terms.append(jax.vmap(read)(widened(input), *places) * weight[:, None])
    return reduce(jnp.add, terms).astype(input.dtype)
