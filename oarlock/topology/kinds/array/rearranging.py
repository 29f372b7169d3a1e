"""Layers that move values to other places: by axis, by row, by window, and between pixels."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, array_layer, as_ids
from oarlock.topology.kinds.array.windows import Sizes, Windows, for_each_axis
from oarlock.topology.kinds.base import Run, layer_kind
from oarlock.topology.kinds.image.geometry import window_count

__all__ = ["im2col", "interpolate", "stochastic_pool", "take_rows", "transpose_axes", "unpool"]

Weights = Mapping[str, jax.Array]


def transpose_axes(input: Layer, order: Sequence[int], name: str | None = None) -> Layer:
    """The axes of the batch in another `order`, which starts with 0.

    Example:
        channels_last = layer.transpose_axes(images, (0, 2, 3, 1))
    """
    return array_layer("transpose_axes", name, one_layer(input), shape=order)


@layer_kind("transpose_axes")
class TransposeAxes(ArrayKind):
    """Its setting `shape` is the order."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        shape, order = self.real_input(0).shape, list(self.settings.shape)
        if order[:1] != [0] or sorted(order) != list(range(len(shape) + 1)):
            raise self.error(
                f"has the order {order}, which must start with 0 and name each axis up to "
                f"{len(shape)} once."
            )
        return Spec(tuple(shape[axis - 1] for axis in order[1:]))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return jnp.transpose(inputs[0].data, tuple(self.settings.shape))


def take_rows(input: Layer, numbers: Layer, name: str | None = None) -> Layer:
    """For each row of `numbers`, which has one value, that row of `input`. NaN if there is none."""
    return array_layer("take_rows", name, [one_layer(input), one_layer(numbers, "numbers")])


@layer_kind("take_rows")
class TakeRows(ArrayKind):
    """A gather along axis 0."""

    def setup(self) -> Spec:
        self.expect_inputs(2)
        self.refuse_sequences()
        self.labels_input(1, 1)
        return Spec(self.real_input(0).shape)

    def output_rows(self, given: Sequence[int]) -> int:
        return given[1]

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x, ids = inputs[0].data, as_ids(inputs[1].rows[:, 0])
        exists = ((ids >= 0) & (ids < x.shape[0])).reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(exists, jnp.take(x, ids, axis=0, mode="clip"), jnp.nan)


def interpolate(
    input: Layer, shape: Sequence[int], function: str = "linear", name: str | None = None
) -> Layer:
    """Each channel resized to `shape`, which has a length for each axis after the channels.

    "linear" keeps the corner pixels at the corners. "nearest" gives place `i` of `m` the pixel
    `i * n // m` of `n`.

    Example:
        larger = layer.interpolate(features, (64, 64))
    """
    return array_layer("interpolate", name, one_layer(input), shape=shape, function=function)


@layer_kind("interpolate")
class Interpolate(Windows):
    """One axis after another."""

    def setup(self) -> Spec:
        self.extent(shape=1)
        self.is_linear = self.chosen({"linear": True, "nearest": False})
        return Spec((self.inputs[0].shape[0], *self.settings.shape))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x: jax.Array = inputs[0].data
        for axis, count in enumerate(self.settings.shape, 2):
            length = x.shape[axis]
            if not self.is_linear:
                x = jnp.take(x, np.arange(count) * length // count, axis, mode="clip")
                continue
            below, rest = np.divmod(np.arange(count) * (length - 1), max(count - 1, 1))
            share = np.float32(rest / max(count - 1, 1))
            spread = np.reshape(share, [-1 if each == axis else 1 for each in range(x.ndim)])
            low, high = (jnp.take(x, below + step, axis, mode="clip") for step in (0, 1))
            x = low * (1 - spread) + high * spread
        return x


def im2col(
    input: Layer,
    window: Sizes,
    name: str | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Layer:
    """The values under each window of `conv_nd`, as [channels * window size, *windows]."""
    sizes = for_each_axis(input, window=window, stride=stride, padding=padding, dilation=dilation)
    return array_layer("im2col", name, input, **sizes)


def _taps(
    x: jax.Array, counts: Sequence[int], places: Sequence[range], strides: Sequence[int]
) -> jax.Array:
    """[rows, channels, place in the window, *counts], for each combination of `places`."""
    spans = [(count - 1) * stride + 1 for count, stride in zip(counts, strides, strict=True)]
    taps = []
    for starts in product(*places):
        cuts = map(slice, starts, np.add(starts, spans).tolist(), strides)
        taps.append(x[:, :, *cuts])
    return jnp.stack(taps, axis=2)


@layer_kind("im2col")
class Im2col(Windows):
    """With zero padding."""

    def setup(self) -> Spec:
        extent, s = self.extent(window=1, stride=1, padding=0, dilation=1), self.settings
        self.places = [range(0, n * gap, gap) for n, gap in zip(s.window, s.dilation, strict=True)]
        sizes = zip(extent, self.places, s.stride, s.padding, strict=True)
        counts = [window_count(n, at[-1] + 1, step, pad, ceil=False) for n, at, step, pad in sizes]
        if min(counts, default=1) < 1:
            raise self.error(f"has no room for its window in axes of lengths {extent}.")
        return Spec((self.inputs[0].shape[0] * math.prod(s.window), *counts))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x = jnp.pad(inputs[0].data, [(pad, pad) for pad in (0, 0, *self.settings.padding)])
        taps = _taps(x, self.output.shape[1:], self.places, self.settings.stride)
        return taps.reshape(-1, *self.output.shape)


def stochastic_pool(
    input: Layer, window: Sizes, name: str | None = None, *, stride: Sizes = 1
) -> Layer:
    """Pooling of values that are not negative, with a last window that may overhang the edge.

    Training draws one value of each window, with a probability in proportion to it. Testing gives
    the expectation of that: the sum of the squares over the sum.
    """
    sizes = for_each_axis(input, window=window, stride=stride)
    return array_layer("stochastic_pool", name, input, **sizes)


@layer_kind("stochastic_pool")
class StochasticPool(Windows):
    """Zeiler and Fergus, 2013."""

    def setup(self) -> Spec:
        extent, s = self.extent(window=1, stride=1), self.settings
        sizes = list(zip(extent, s.window, s.stride, strict=True))
        counts = [window_count(length, size, step, 0, ceil=True) for length, size, step in sizes]
        if min(counts, default=1) < 1:
            raise self.error(f"has no room for its window in axes of lengths {extent}.")
        self.overhangs = [(size - length) % step for length, size, step in sizes]
        return Spec((self.inputs[0].shape[0], *counts))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        s, x = self.settings, jnp.pad(inputs[0].data, [(0, n) for n in (0, 0, *self.overhangs)])
        taps = _taps(x, self.output.shape[1:], [*map(range, s.window)], s.stride)
        if not run.training:
            total = taps.sum(axis=2)
            return jnp.square(taps).sum(axis=2) / jnp.where(total == 0, 1, total)
        sums = taps.cumsum(axis=2)
        mark = (1 - jax.random.uniform(run.key(), sums[:, :, -1:].shape)) * sums[:, :, -1:]
        return jnp.take_along_axis(taps, (sums >= mark).argmax(2, keepdims=True), 2)[:, :, 0]


def unpool(input: Layer, places: Layer, shape: Sequence[int], name: str | None = None) -> Layer:
    """Channels of `shape` that are zero, but for each value of `input` at its flat place.

    `places` has the shape of `input`, as `pool_argmax` gives it. Of two values for one place the
    later stays, and both get the gradient. A place outside `shape` makes its channel NaN.
    """
    return array_layer("unpool", name, [one_layer(input), one_layer(places, "places")], shape=shape)


@layer_kind("unpool")
class Unpool(ArrayKind):
    """The decoder's step of SegNet."""

    def setup(self) -> Spec:
        self.expect_inputs(2)
        shape = self.real_input(0).shape
        self.positive(length=min(self.settings.shape, default=0))
        if not shape or self.real_input(1).shape != shape:
            raise self.error("needs values and places of one shape, with an axis of channels.")
        return Spec((shape[0], *self.settings.shape))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        size, count = math.prod(self.settings.shape), math.prod(self.inputs[0].shape[1:])

        def channel(x: jax.Array, places: jax.Array) -> jax.Array:
            fixed = jax.lax.stop_gradient(x)
            last = jnp.full(size, -1).at[places].max(jnp.arange(count))
            y = jnp.where(last < 0, 0, fixed[last]).at[places].add(x - fixed)
            return jnp.where(((places >= 0) & (places < size)).all(), y, jnp.nan)

        x, places = (each.data.reshape(-1, count) for each in inputs)
        return jax.vmap(channel)(x, as_ids(places)).reshape(-1, *self.output.shape)
