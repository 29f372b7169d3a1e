"""The layers of detectors: prior boxes, and pooling over regions of interest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.checks import number
from oarlock.base.errors import ArgumentError
from oarlock.topology.builder.node import Layer, one_layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, array_layer, as_ids
from oarlock.topology.kinds.base import Run, layer_kind

__all__ = ["prior_boxes", "roi_max_pool"]

Weights = Mapping[str, jax.Array]

# Far beyond any image, and small enough for int32.
_FARTHEST = 2.0**24


class _OfImages(ArrayKind):
    """Its first input's rows are channels, height and width."""

    def image_shape(self) -> tuple[int, ...]:
        self.refuse_sequences()
        if len(shape := self.real_input(0).shape) != 3:
            raise self.error(f"needs rows of channels, height and width, but has {shape}.")
        return shape


def prior_boxes(
    input: Layer,
    sizes: Sequence[tuple[float, float]],
    name: str | None = None,
    *,
    step: tuple[float, float] | None = None,
    offset: float = 0.5,
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    clip: bool = False,
) -> Layer:
    """SSD's default boxes for a feature map: one row of shape [2, 4 * boxes], for any batch.

    Its first half has the left, top, right and bottom of each box, and its second the `variances`.
    Each pixel in turn has a box for each (width, height) of `sizes`, about the centre
    `(column + offset, row + offset) * step`. All lengths are fractions of the image, and by default
    the pixels tile it. `clip` cuts the boxes to the image.

    Example:
        priors = layer.prior_boxes(features, [(0.2, 0.2), (0.28, 0.14), (0.14, 0.28)])
    """
    if np.shape(sizes)[1:] != (2,) or len(variances) != 4 or len(step or (0, 0)) != 2:
        raise ArgumentError("prior_boxes takes pairs for its sizes and its step, and 4 variances.")
    steps = [number("step", each, above=0) for each in step] if step else [0, 0]
    arguments = [number("offset", offset), *steps, *variances, *np.ravel(sizes)]
    function = "clipped" if clip else "whole"
    return array_layer(
        "prior_boxes", name, one_layer(input), arguments=arguments, function=function
    )


@layer_kind("prior_boxes")
class PriorBoxes(_OfImages):
    """Its arguments are the offset, two steps (0 to tile), four variances, and then the sizes."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        _, height, width = self.image_shape()
        given = np.array(self.settings.arguments)
        if len(given) < 9 or len(given) % 2 == 0 or not (given[3:] > 0).all():
            raise self.error("needs sizes and variances that are above 0.")
        (offset,), steps, variances, sizes = np.split(given, [1, 3, 7])
        steps = np.where(steps > 0, steps, [1 / width, 1 / height])
        pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1)
        centres, half = (pixels[:, :, None] + offset) * steps, sizes.reshape(-1, 2) / 2
        boxes = np.concatenate([centres - half, centres + half], axis=-1)
        if self.chosen({"clipped": True, "whole": False}):
            boxes = boxes.clip(0, 1)
        self.boxes = np.stack([boxes, np.broadcast_to(variances, boxes.shape)]).reshape(1, 2, -1)
        return Spec(self.boxes.shape[1:])

    def output_rows(self, given: Sequence[int]) -> int:
        return 1

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return jnp.asarray(self.boxes, jnp.float32)


def roi_max_pool(
    input: Layer, regions: Layer, shape: Sequence[int], name: str | None = None, *, scale: float = 1
) -> Layer:
    """Fast R-CNN's pooling: the maxima of `shape` (height, width) bins in each region of interest.

    A row of `regions` is an image's number in the batch, and the left, top, right and bottom pixel.
    Those are multiplied by `scale` and rounded. A bin outside the image gives 0, and a number that
    is no image's gives NaN. There is one row of [channels, *shape] for each region.
    """
    inputs = [one_layer(input), one_layer(regions, "regions")]
    return array_layer(
        "roi_max_pool", name, inputs, shape=shape, arguments=[number("scale", scale)]
    )


@layer_kind("roi_max_pool")
class ROIPool(_OfImages):
    """The gradient goes to the first maximum of each bin."""

    def setup(self) -> Spec:
        self.expect_inputs(2)
        s, channels = self.settings, self.image_shape()[0]
        if self.real_input(1).size != 5:
            raise self.error(f"needs five numbers a row from its {self.input_name(1)}.")
        if len(s.shape) != 2 or min(s.shape) < 1 or len(s.arguments) != 1:
            raise self.error("needs a height and a width of at least 1, and one scale.")
        return Spec((channels, *s.shape))

    def output_rows(self, given: Sequence[int]) -> int:
        return given[1]

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        x, regions = inputs[0].data, jax.lax.stop_gradient(inputs[1].rows)
        count, channels, height, width = x.shape
        edges = jax.lax.round(regions[:, 1:] * self.settings.arguments[0])
        left, top, right, bottom = edges.clip(-_FARTHEST, _FARTHEST).T
        first_row, rows = (
            each[:, :, None] for each in _bins(top, bottom, self.output.shape[1], height)
        )
        first_column, columns = (
            each[:, None] for each in _bins(left, right, self.output.shape[2], width)
        )
        image = as_ids(regions[:, 0])[:, None, None]
        corner = (image.clip(0, count - 1) * height + first_row) * width + first_column
        pixels = jnp.moveaxis(x, 1, -1).reshape(-1, channels)
        fixed, widest = jax.lax.stop_gradient(pixels), jnp.maximum(columns.max(), 1)

        def visit(at: Any, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """One place of all bins at once."""
            (best, places), (row, column) = found, jnp.divmod(at, widest)
            place = corner + row * width + column
            values = jnp.take(fixed, place, axis=0, mode="clip")
            wins = ((row < rows) & (column < columns))[..., None] & (
                (values > best) | jnp.isnan(values)
            )
            return jnp.where(wins, values, best), jnp.where(wins, place[..., None], places)

        shape = (*corner.shape, channels)
        start = jnp.full(shape, -math.inf, x.dtype), jnp.broadcast_to(corner[..., None], shape)
        _, places = jax.lax.fori_loop(0, rows.max() * widest, visit, start)
        y = jnp.take_along_axis(pixels, places.reshape(-1, channels), 0, mode="clip").reshape(shape)
        y = jnp.where(((rows > 0) & (columns > 0))[..., None], y, 0)
        return jnp.moveaxis(
            jnp.where(((image >= 0) & (image < count))[..., None], y, jnp.nan), -1, 1
        )


def _bins(low: jax.Array, high: jax.Array, count: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Each bin's first pixel and number of pixels on one axis, as [regions, count]."""
    # Caffe's float32 quotient decides the edges, and XLA would multiply by a constant's reciprocal.
    barrier: Any = jax.lax.optimization_barrier
    divisor = barrier(jnp.full_like(low, count))
    marks = (jnp.maximum(high - low + 1, 1) / divisor)[:, None] * jnp.arange(count + 1.0)[None]
    start = (jnp.floor(marks[:, :-1]) + low[:, None]).clip(0, length).astype(jnp.int32)
    stop = (jnp.ceil(marks[:, 1:]) + low[:, None]).clip(0, length).astype(jnp.int32)
    return start, stop - start
