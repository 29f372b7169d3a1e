"""Layers that work value by value on arrays: functions, combinations, scales and biases."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, array_layer, with_settings
from oarlock.topology.kinds.base import BIAS, Run, Weight, layer_kind

__all__ = ["bias_axes", "combine", "pointwise", "scale_axes"]

Weights = Mapping[str, jax.Array]
Function = Callable[..., jax.Array]


def _power(x: jax.Array, exponent: float) -> jax.Array:
    return x ** (int(exponent) if exponent.is_integer() else exponent)


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    """jnp.clip would halve the gradient at the bounds."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, jnp.float32(1 - rate), x.shape), x / (1 - rate), 0)


# Each with the number of its arguments.
_FUNCTIONS: dict[str, tuple[int, Function]] = {
    "leaky_relu": (1, lambda x, slope: jnp.where(x > 0, x, slope * x)),
    "elu": (1, jax.nn.elu),
    "swish": (1, lambda x, beta: x * jax.nn.sigmoid(beta * x)),
    "power": (1, _power),
    "threshold": (1, lambda x, threshold: (x > threshold).astype(x.dtype)),
    "clamp": (2, _clamp),
    "dropout": (1, _dropout),
    "stop_gradient": (0, jax.lax.stop_gradient),
}


def pointwise(input: Layer, function: str, *arguments: float, name: str | None = None) -> Layer:
    """A function of each value, with its fixed numbers.

    The functions are "leaky_relu" (slope), "elu" (alpha), "swish" (beta), "power" (exponent),
    "threshold" (1 above it, else 0), "clamp" (low, high), "dropout" (rate; in testing too) and
    "stop_gradient".
    """
    return array_layer("pointwise", name, one_layer(input), function=function, arguments=arguments)


@layer_kind("pointwise")
class Pointwise(ArrayKind):
    """y = function(x, *arguments)."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        count, self.function = self.chosen(_FUNCTIONS)
        self.arguments = arguments = list(self.settings.arguments)
        if len(arguments) != count:
            raise self.error(f"needs {count} number(s) for {self.settings.function}: {arguments}.")
        if self.function is _dropout and not 0 <= arguments[0] < 1:
            raise self.error(f"has the rate {arguments[0]}, which must be at least 0 and below 1.")
        return Spec(self.real_input(0).shape)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        key = [run.key()] if self.function is _dropout else []
        return Value(self.function(inputs[0].data, *self.arguments, *key))


def _largest(first: jax.Array, *others: jax.Array) -> jax.Array:
    best = jnp.where((first > others[0]) | jnp.isnan(first), first, others[0])
    for each in others[1:]:
        best = jnp.where((each > best) | jnp.isnan(each), each, best)
    return best


def combine(input: Sequence[Layer], function: str, name: str | None = None) -> Layer:
    """The "product" or the "max" of inputs of one shape. For their sum, use `addto`.

    The gradient of a tie goes to the second input if that is part of it, and else to the earliest.
    """
    return array_layer("combine", name, input, function=function)


@layer_kind("combine")
class Combine(ArrayKind):
    """Several inputs, value by value."""

    def setup(self) -> Spec:
        self.expect_inputs(2, math.inf)
        functions: dict[str, Function] = {
            "product": lambda *factors: reduce(jnp.multiply, factors),
            "max": _largest,
        }
        self.function = self.chosen(functions)
        shapes = [self.real_input(at).shape for at in range(len(self.inputs))]
        if len(set(shapes)) > 1:
            raise self.error(f"needs inputs of one shape, but has {shapes}.")
        return Spec(shapes[0])

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return self.function(*(each.data for each in inputs))


def scale_axes(
    input: Layer,
    operand: Layer | None = None,
    name: str | None = None,
    *,
    axis: int = 1,
    num_axes: int = 1,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = False,
) -> Layer:
    """`x * s`, plus a bias if asked for, with `s` lined up from `axis` and spread over the others.

    `s` is a weight over `num_axes` axes that starts at 1, or else each row of `operand`.
    """
    inputs = [one_layer(input), *([] if operand is None else [one_layer(operand, "operand")])]
    conf = with_settings(start("scale_axes", name, inputs), axis=axis, num_axes=num_axes)
    return finish(conf, inputs, "scale_axes", {"w0": param_attr}, bias_attr)


def bias_axes(
    input: Layer,
    operand: Layer | None = None,
    name: str | None = None,
    *,
    axis: int = 1,
    num_axes: int = 1,
    param_attr: Param | None = None,
) -> Layer:
    """`x + b`, with `b` as the `s` of `scale_axes`. A weight starts at 0."""
    inputs = [one_layer(input), *([] if operand is None else [one_layer(operand, "operand")])]
    conf = with_settings(start("bias_axes", name, inputs), axis=axis, num_axes=num_axes)
    return finish(conf, inputs, "bias_axes", {"w0": param_attr})


@layer_kind("scale_axes", "bias_axes")
class AlongAxes(ArrayKind):
    """An operand that covers some axes. As an input, it has a row for each row or one for all."""

    def setup(self) -> Spec:
        self.expect_inputs(1, 2)
        shape, self.scales = self.real_input(0).shape, self.conf.type == "scale_axes"
        learned = len(self.inputs) == 1
        count = self.settings.num_axes if learned else len(self.real_input(1).shape)
        before = self.checked_axis() - 1 if count else 0
        covered = shape[before : before + count]
        if len(covered) != count or not (learned or covered == self.inputs[1].shape):
            found = f"{count} axes" if learned else f"shape {self.inputs[1].shape}"
            raise self.error(
                f"has an operand of {found}, which does not fit rows of shape {shape} from axis "
                f"{before + 1} on."
            )
        self.spread = (*[1] * before, *covered, *[1] * (len(shape) - before - count))
        if learned:
            self.weights["w0"] = Weight((1, *covered), mean=float(self.scales))
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, *covered))
        return Spec(shape)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        def lined_up(operand: jax.Array) -> jax.Array:
            return operand.reshape(len(operand), *self.spread)

        x = inputs[0].data
        operand = lined_up(weights["w0"] if len(inputs) == 1 else inputs[1].data)
        y = x * operand if self.scales else x + operand
        if BIAS in weights:
            y += lined_up(weights[BIAS])
        return Value(y)
