"""Layers that give one value for each value of their input."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe, number, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, layers, one_layer, start
from oarlock.topology.compiler.values import Spec
from oarlock.topology.kinds.base import BIAS, Weight, layer_kind
from oarlock.topology.kinds.dense.formulas import Formula, expect_one_size, plain_layer
from oarlock.topology.kinds.image.geometry import image_for_builder

__all__ = [
    "clip",
    "interpolation",
    "power",
    "prelu",
    "row_l2_norm",
    "scale_shift",
    "scaling",
    "slope_intercept",
    "sum_to_one_norm",
]


def scaling(input: Layer, weight: Layer, name: str | None = None) -> Layer:
    """Each row of `input` times the one value in that row of `weight`."""
    return plain_layer("scaling", name, {"weight": weight, "input": input})


@layer_kind("scaling")
class Scaling(Formula):
    """w * x, for inputs (w, x)."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        self.expect_one_value(0)
        return specs[1].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        w, x = rows
        return w * x


def power(input: Layer, weight: Layer, name: str | None = None) -> Layer:
    """Each row of `input` to the power of the one value in that row of `weight`."""
    return plain_layer("power", name, {"weight": weight, "input": input})


@layer_kind("power")
class Power(Scaling):
    """x ** w, for inputs (w, x)."""

    singular = True

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        w, x = rows
        # The gradient of 0 ** 0 would be 0 * inf.
        return jnp.where((x == 0) & (w == 0), 1, x) ** w


def interpolation(input: Sequence[Layer], weight: Layer, name: str | None = None) -> Layer:
    """`w * a + (1 - w) * b`, for `input=[a, b]` and one value a row in `weight`."""
    if len(pair := layers(input)) != 2:
        raise ArgumentError(f"input must be a list of two layers, got {describe(input)}.")
    return plain_layer("interpolation", name, {"weight": weight, "a": pair[0], "b": pair[1]})


@layer_kind("interpolation")
class Interpolation(Formula):
    """w * a + (1 - w) * b, for inputs (w, a, b)."""

    arity = 3

    def shape(self, *specs: Spec) -> Shape:
        self.expect_one_value(0)
        expect_one_size(self, 1, 2)
        return specs[1].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        w, a, b = rows
        return w * a + (1 - w) * b


def slope_intercept(
    input: Layer, name: str | None = None, *, slope: float = 1.0, intercept: float = 0.0
) -> Layer:
    """`slope * x + intercept`, with fixed numbers."""
    slope, intercept = number("slope", slope), number("intercept", intercept)
    return plain_layer("slope_intercept", name, {"input": input}, slope=slope, intercept=intercept)


@layer_kind("slope_intercept")
class SlopeIntercept(Formula):
    """slope * x + intercept."""

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        return self.conf.slope * rows[0] + self.conf.intercept


def scale_shift(
    input: Layer,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
) -> Layer:
    """`w * x + b`, with two trained numbers that start at 1 and 0."""
    inputs = [one_layer(input)]
    conf = start("scale_shift", name, inputs)
    return finish(conf, inputs, "scale_shift", {"w0": param_attr}, bias_attr)


@layer_kind("scale_shift")
class ScaleShift(Formula):
    """w * x, plus a bias of one value."""

    def shape(self, *specs: Spec) -> Shape:
        self.weights["w0"] = Weight((1, 1), mean=1)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, 1))
        return specs[0].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        return weights["w0"] * rows[0]


def clip(input: Layer, min: float, max: float, name: str | None = None) -> Layer:
    """Each value, held between `min` and `max`. One that was outside has no gradient."""
    inputs = [one_layer(input)]
    conf = start("clip", name, inputs)
    bounds = conf.inputs[0].clip_conf
    bounds.min, bounds.max = number("min", min), number("max", max)
    return finish(conf, inputs, "clip")


@layer_kind("clip")
class Clip(Formula):
    """The gradient at a bound is 1, where jnp.clip's is a half."""

    def shape(self, *specs: Spec) -> Shape:
        bounds = self.conf.inputs[0].clip_conf
        self.low, self.high = bounds.min, bounds.max
        if not self.low < self.high:
            raise self.error(f"needs min below max, but has {self.low:g} and {self.high:g}.")
        return specs[0].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        (x,) = rows
        return jnp.where(x < self.low, self.low, jnp.where(x > self.high, self.high, x))


def prelu(
    input: Layer,
    name: str | None = None,
    *,
    partial_sum: int = 1,
    channel_shared: bool | None = None,
    num_channels: int | None = None,
    param_attr: Param | None = None,
) -> Layer:
    """`x` where it is positive, and elsewhere `x` times a trained slope that starts at 0.25.

    Each run of `partial_sum` values has one slope. In its place, `channel_shared=True` gives one
    slope in all, and `channel_shared=False` one for each channel of an image.
    """
    inputs = [one_layer(input)]
    conf = start("prelu", name, inputs)
    conf.partial_sum = whole_number("partial_sum", partial_sum, most=2**31 - 1)
    if channel_shared is not None:
        if partial_sum != 1:
            raise ArgumentError("Give prelu a partial_sum or channel_shared, and not both.")
        slopes = 1 if channel_shared else image_for_builder(conf, input, num_channels)[0]
        conf.partial_sum = input.size // slopes
    return finish(conf, inputs, "prelu_layer", {"w0": param_attr})


@layer_kind("prelu")
class ParametricRelu(Formula):
    """x if x > 0, and otherwise x * w[column // partial_sum]."""

    def shape(self, *specs: Spec) -> Shape:
        size, shared = specs[0].size, self.conf.partial_sum
        if shared < 1 or size % shared:
            raise self.error(f"has partial_sum {shared}, which must divide its {size} values.")
        self.weights["w0"] = Weight((1, size // shared), mean=0.25)
        return specs[0].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        (x,) = rows
        return jnp.where(x > 0, x, x * jnp.repeat(weights["w0"], self.conf.partial_sum, axis=1))


def sum_to_one_norm(input: Layer, name: str | None = None) -> Layer:
    """Each row divided by its sum. A row of zeros stays zero, and gets no gradient."""
    return plain_layer("sum_to_one_norm", name, {"input": input})


@layer_kind("sum_to_one_norm")
class SumToOne(Formula):
    """x / sum(x), with no epsilon."""

    singular = True

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        (x,) = rows
        is_zero = (x == 0).all(axis=1, keepdims=True)
        return jnp.where(is_zero, 0, x / jnp.where(is_zero, 1, x.sum(axis=1, keepdims=True)))


def row_l2_norm(input: Layer, name: str | None = None) -> Layer:
    """Each row divided by its Euclidean length. A row of zeros stays zero, and gets no gradient."""
    return plain_layer("row_l2_norm", name, {"input": input})


@layer_kind("row_l2_norm")
class UnitLength(Formula):
    """x / |x|, with no epsilon."""

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        return unit(rows[0])


def unit(x: jax.Array) -> jax.Array:
    """`x` at length 1 along its last axis. A zero vector stays zero.

    Its gradient is zero too. An epsilon under the length would make it 1 / epsilon instead.
    """
    largest = jax.lax.stop_gradient(jnp.abs(x).max(axis=-1, keepdims=True))
    is_zero = largest == 0
    # Without this, the squares of large or tiny values would leave the range of float32.
    x = x / jnp.where(is_zero, 1, largest)
    squares = jnp.where(is_zero, 1, jnp.square(x).sum(axis=-1, keepdims=True))
    return jnp.where(is_zero, 0, x / jnp.sqrt(squares))
