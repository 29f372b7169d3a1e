"""Layers between raw values and a model: filling, scaling, and ids as vectors.

Their weights are statistics of the training data. They are static, so no rule changes them.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import poisoned
from oarlock.topology.kinds.base import LayerKind, Run, Weight, layer_kind

__all__ = ["fill_missing", "one_hot", "standardize", "unstandardize"]


def _statistic(what: str, given: ArrayLike, size: int, *, positive: bool = False) -> Param:
    try:
        values = np.broadcast_to(np.asarray(given, np.float64).reshape(-1), (size,))
    except (TypeError, ValueError):
        raise ArgumentError(f"{what} must be 1 or {size} numbers, got {describe(given)}.") from None
    if positive and not (values > 0).all():
        raise ArgumentError(f"{what} must be above 0. Give a constant column the {what} 1.")
    return Param(initializer=values, is_static=True)


def fill_missing(
    input: Layer, value: ArrayLike = 0.0, name: str | None = None, *, mark: Sequence[int] = ()
) -> Layer:
    """`input` with `value` in place of each NaN.

    Args:
        value: One number, or one for each of the input's values, such as the training data's means.
        mark: Positions in the input. Each adds a value at the end, 1 where that position was NaN.

    Example:
        filled = layer.fill_missing(x, np.nanmean(train_x, axis=0), mark=[2])
    """
    inputs = [one_layer(input)]
    conf = start("fill_missing", name, inputs)
    conf.offset[:] = [whole_number("mark", each, 0, input.size - 1) for each in mark]
    return finish(conf, inputs, "fill_missing", {"value": _statistic("value", value, input.size)})


@layer_kind("fill_missing")
class FillMissing(LayerKind):
    """The marked positions are in `offset`."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec, marks = self.real_input(0), self.conf.offset
        if marks and max(marks) >= spec.size:
            raise self.error(f"marks position {max(marks)}, but its input has {spec.size} values.")
        self.weights["value"] = Weight((1, spec.size))
        return Spec((spec.size + len(marks),) if marks else spec.shape)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        x = inputs[0].rows
        missing = jnp.isnan(x)
        y = jnp.where(missing, weights["value"], x)
        if marks := list(self.conf.offset):
            return jnp.concatenate([y, missing.astype(y.dtype)[:, np.array(marks)]], axis=1)
        return y.reshape(inputs[0].data.shape)


def standardize(input: Layer, mean: ArrayLike, scale: ArrayLike, name: str | None = None) -> Layer:
    """`(x - mean) / scale`, with one number, or one for each of the input's values, in both.

    They are stored with the weights, and are not trained.

    Example:
        scaled = layer.standardize(x, train_x.mean(axis=0), train_x.std(axis=0))
    """
    return _scaling("standardize", input, mean, scale, name)


def unstandardize(
    input: Layer, mean: ArrayLike, scale: ArrayLike, name: str | None = None
) -> Layer:
    """`x * scale + mean`, which gives a prediction of a standardized target its own units again.

    Example:
        cost = layer.square_error_cost(output, layer.standardize(price, mean, scale))
        topology = parse_network(cost, layer.unstandardize(output, mean, scale))
    """
    return _scaling("unstandardize", input, mean, scale, name)


def _scaling(type: str, input: Layer, mean: ArrayLike, scale: ArrayLike, name: str | None) -> Layer:
    inputs = [one_layer(input)]
    statistics = {
        "mean": _statistic("mean", mean, input.size),
        "scale": _statistic("scale", scale, input.size, positive=True),
    }
    return finish(start(type, name, inputs), inputs, type, statistics)


@layer_kind("standardize", "unstandardize")
class Standardize(LayerKind):
    """(x - mean) / scale, or its inverse."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        spec = self.real_input(0)
        self.weights["mean"] = Weight((1, spec.size))
        self.weights["scale"] = Weight((1, spec.size), mean=1)
        return Spec(spec.shape)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        x, mean, scale = inputs[0].rows, weights["mean"], weights["scale"]
        y = (x - mean) / scale if self.conf.type == "standardize" else x * scale + mean
        return y.reshape(inputs[0].data.shape)


def one_hot(input: Layer, name: str | None = None) -> Layer:
    """A vector with a value for each possible id of `input`: 1 at the row's id, and else 0.

    Example:
        features = layer.concat([numbers, layer.one_hot(city)])
    """
    inputs = [one_layer(input)]
    return finish(start("one_hot", name, inputs), inputs, "one_hot")


@layer_kind("one_hot")
class OneHot(LayerKind):
    """As in an embedding, the id -1 gives zeros, and any other that is out of range NaN."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        return Spec((self.id_input(0),))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        ids, size = inputs[0].data.reshape(-1), self.output.size
        return poisoned(jax.nn.one_hot(ids, size, dtype=jnp.float32), (ids >= -1) & (ids < size))
