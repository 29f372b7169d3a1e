"""Costs of real values: their distance from a label, or their plain sum."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import number
from oarlock.topology.builder.node import Layer, finish, one_layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import Run, layer_kind
from oarlock.topology.kinds.costs.base import (
    CoeffIgnoringCost,
    PredictionCost,
    cost_config,
    start_cost,
)

__all__ = ["huber_regression_cost", "smooth_l1_cost", "square_error_cost", "sum_cost"]


class _RegressionCost(PredictionCost):
    """A cost of the difference between two vectors."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        self.real_input(0)
        self.real_input(1)
        if prediction.size != label.size:
            return (
                f"has a prediction of size {prediction.size} and a label of size {label.size}. "
                "They must be equal."
            )
        return None


def square_error_cost(
    input: Layer,
    label: Layer,
    weight: Layer | None = None,
    name: str | None = None,
    *,
    coeff: float = 1.0,
) -> Layer:
    """The sum of squared differences over a sample's values, with no factor of one half.

    Args:
        input: The prediction, [batch, size].
        label: The target, [batch, size].
        weight: A layer of size 1, which multiplies each sample's loss.
        name: The layer's name.
        coeff: Multiplies this loss in the sum of a model's losses.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> guess = layer.data("guess", data_type.dense_vector(2))
        >>> truth = layer.data("truth", data_type.dense_vector(2))
        >>> model = topology.parse_network(layer.square_error_cost(guess, truth))
        >>> samples = [{"guess": [0, 0], "truth": [3, 4]}]
        >>> SGDTrainer(optimizer.Adam()).test(samples, model, parameters.create(model)).cost
        25.0
    """
    conf, inputs = start_cost("square_error", input, label, weight, name, coeff)
    return finish(conf, inputs, "square_error_cost")


@layer_kind("square_error")
class SquareError(_RegressionCost):
    """(p - y) ** 2."""

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        return jnp.square(prediction.rows - label.rows)


def huber_regression_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    delta: float = 1.0,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """Half the squared difference up to `delta` and linear beyond, summed over a sample."""
    conf, inputs = start_cost("huber_regression", input, label, weight, name, coeff)
    conf.delta = number("delta", delta, above=0)
    return finish(conf, inputs, "huber_regression_cost")


@layer_kind("huber_regression")
class HuberRegression(_RegressionCost):
    """With d = |p - y|: d ** 2 / 2 up to delta, and delta * (d - delta / 2) beyond."""

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        return _huber(jnp.abs(prediction.rows - label.rows), self.conf.delta)


def _huber(distance: jax.Array, delta: float) -> jax.Array:
    return jnp.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2))


def smooth_l1_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """Half the squared difference up to 1 and linear beyond, summed over a sample."""
    conf, inputs = start_cost("smooth_l1", input, label, weight, name, coeff)
    return finish(conf, inputs, "smooth_l1_cost")


@layer_kind("smooth_l1")
class SmoothL1(_RegressionCost):
    """With d = |p - y|: d ** 2 / 2 up to 1, and d - 1 / 2 beyond."""

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        return _huber(jnp.abs(prediction.rows - label.rows), 1)


def sum_cost(input: Layer, name: str | None = None, *, coeff: float = 1.0) -> Layer:
    """The sum of a sample's values. It makes a cost of anything that other layers compute."""
    inputs = [one_layer(input)]
    return finish(cost_config("sum_cost", name, inputs, coeff), inputs, "sum_cost")


@layer_kind("sum_cost")
class SumCost(CoeffIgnoringCost):
    """The sum of x."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.real_input(0)
        return Spec((1,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        return inputs[0].rows.sum(axis=1, keepdims=True)
