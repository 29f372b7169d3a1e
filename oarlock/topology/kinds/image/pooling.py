"""Max and average pooling of images."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.backend.device import is_exporting
from oarlock.base.checks import one_of
from oarlock.base.errors import choices
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import LayerKind, Run, layer_kind
from oarlock.topology.kinds.image.geometry import (
    Extent,
    height_and_width,
    image_for_builder,
    image_input,
    window_count,
    y_and_x,
)
from oarlock.topology.kinds.image.windows import Windows

__all__ = ["img_pool"]

_MAX_TYPES = ("max-projection", "cudnn-max-pool", "max-pool-with-mask")
_AVERAGE_TYPES = ("avg-projection", "cudnn-avg-pool")


def img_pool(
    input: Layer,
    pool_size: Extent,
    stride: Extent | None = None,
    pool_type: str = "max",
    name: str | None = None,
    *,
    padding: Extent = 0,
    ceil_mode: bool = True,
    exclude_mode: bool = True,
    num_channels: int | None = None,
    pool_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
) -> Layer:
    """The "max" or "avg" of each window. The stride defaults to the window's size.

    Sizes are given as in `img_conv`. With `ceil_mode`, a last window may hang over the edge, so
    that no pixel is left out. An average counts real pixels alone, or without `exclude_mode`
    the whole window.
    """
    inputs = [one_layer(input)]
    conf = start("pool", name, inputs)
    pool = conf.inputs[0].pool_conf
    pool.pool_type = f"{one_of('pool_type', pool_type, ('max', 'avg'))}-projection"
    if pool_type == "max":
        pool.first_tie_only = True
    else:
        pool.exclude_mode = bool(exclude_mode)
    pool.channels, *extent = image_for_builder(conf, input, num_channels)
    window = height_and_width("pool_size", pool_size, pool_size_y)
    if stride is None:
        stride, stride_y = window[1], window[0] if stride_y is None else stride_y
    strides = height_and_width("stride", stride, stride_y)
    pads = height_and_width("padding", padding, padding_y, least=0)
    pool.img_size_y, pool.img_size = extent
    pool.size_y, pool.size_x = window
    pool.stride_y, pool.stride = strides
    pool.padding_y, pool.padding = pads
    pool.output_y, pool.output_x = (
        _windows_with_pixels(*axis, ceil=ceil_mode)
        for axis in zip(extent, window, strides, pads, strict=True)
    )
    return finish(conf, inputs, "pool")


def _windows_with_pixels(length: int, window: int, stride: int, padding: int, ceil: bool) -> int:
    starting_inside = (length + padding - 1) // stride + 1
    return max(0, min(window_count(length, window, stride, padding, ceil=ceil), starting_inside))


def _real_pixels(windows: Windows) -> NDArray[np.int_]:
    """How many of each window's places lie inside the image."""
    starts = np.arange(windows.count) * windows.stride - windows.padding
    return np.minimum(starts + windows.window, windows.length) - np.maximum(starts, 0)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maximum_of_all_ties(x: jax.Array, windows: Windows, axis: int) -> jax.Array:
    """As in Paddle, every pixel that has the maximum gets its whole gradient."""
    return reduce(jnp.maximum, windows.taps(x, axis, -jnp.inf))


@_maximum_of_all_ties.defjvp
def _maximum_jvp(
    windows: Windows, axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y = _maximum_of_all_ties(primals[0], windows, axis)
    taps = windows.taps(primals[0], axis, -jnp.inf), windows.taps(tangents[0], axis, 0)
    terms = [jnp.where(tap == y, tangent, 0) for tap, tangent in zip(*taps, strict=True)]
    return y, reduce(jnp.add, terms)


@layer_kind("pool")
class Pool(LayerKind):
    """The maximum or the mean of each window."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.pool = pool = self.conf.inputs[0].pool_conf
        if pool.pool_type not in (known := _MAX_TYPES + _AVERAGE_TYPES):
            raise self.error(f"has pool_type {pool.pool_type!r}. {choices(pool.pool_type, known)}")
        self.image = image_input(self, 0, (pool.channels, *y_and_x(pool, "img_size_y", "img_size")))
        # The message has no flag for rounding up, so its recorded sizes say which was meant.
        self.rows, self.columns = (
            Windows(*settings)
            for settings in zip(
                self.image[1:],
                y_and_x(pool, "size_y", "size_x"),
                y_and_x(pool, "stride_y", "stride"),
                y_and_x(pool, "padding_y", "padding"),
                y_and_x(pool, "output_y", "output_x"),
                strict=True,
            )
        )
        for axis in (self.rows, self.columns):
            self._check(axis)
        return Spec((pool.channels, self.rows.count, self.columns.count))

    def _check(self, axis: Windows) -> None:
        settings = (axis.length, axis.window, axis.stride, axis.padding)
        described = "{} pixels, a window of {}, stride {} and padding {}".format(*settings)
        if min(axis.window, axis.stride, axis.count) < 1:
            raise self.error(f"has no output for {described}. Use a smaller window.")
        if _real_pixels(axis).min() < 1:
            raise self.error(f"has a window that holds no pixel, with {described}.")
        fewest, most = (_windows_with_pixels(*settings, ceil=ceil) for ceil in (False, True))
        if not fewest <= axis.count <= most:
            raise self.error(f"records an output of {axis.count}, but {described} give {most}.")

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        x = inputs[0].data.reshape(len(inputs[0].data), *self.image)
        if self.pool.pool_type in _AVERAGE_TYPES:
            return Value(self._reduced(x, 0.0, jax.lax.add) / self._divisors())
        if self.pool.first_tie_only or is_exporting():
            return Value(self._reduced(x, -np.inf, jax.lax.max))
        return Value(_maximum_of_all_ties(_maximum_of_all_ties(x, self.columns, 3), self.rows, 2))

    def _reduced(self, x: jax.Array, start: float, combine: Callable[..., jax.Array]) -> jax.Array:
        axes = self.rows, self.columns
        window, strides = (1, 1, *(it.window for it in axes)), (1, 1, *(it.stride for it in axes))
        padding = [(0, 0), (0, 0), *(it.margins for it in axes)]
        y: jax.Array = jax.lax.reduce_window(x, start, combine, window, strides, padding)
        return y

    def _divisors(self) -> NDArray[np.float32] | int:
        if self.pool.HasField("exclude_mode") and not self.pool.exclude_mode:
            return self.rows.window * self.columns.window
        pixels = np.outer(_real_pixels(self.rows), _real_pixels(self.columns))
        return pixels.astype(np.float32)[None, None]
