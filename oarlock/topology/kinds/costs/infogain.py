"""Caffe's costs on the logarithms of probabilities."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from oarlock.topology.builder.node import Layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import CostKind, Run, layer_kind
from oarlock.topology.kinds.costs.class_scores import ClassScores, shares
from oarlock.topology.kinds.costs.normalized import Normalized, array_cost, with_gradient_of

__all__ = ["infogain_cost", "log_loss_cost"]

Weights = Mapping[str, jax.Array]

_LEAST_PROBABILITY = 1e-20


def infogain_cost(
    input: Layer,
    label: Layer,
    matrix: Layer | ArrayLike,
    name: str | None = None,
    *,
    axis: int = 1,
    ignore_label: int | None = None,
    normalization: str = "valid",
    coeff: float = 1.0,
) -> Layer:
    """`-sum(matrix[label] * log(softmax(input)))`, which with the identity is `softmax_cost`.

    `matrix` is [classes, classes]: an array, or a layer whose first row has it. A diagonal one
    weighs the classes. A probability counts as at least 1e-20, and keeps its gradient. The options
    are those of `softmax_cost`.
    """
    given, fixed = (
        ([matrix], None) if isinstance(matrix, Layer) else ([], np.ravel(matrix).tolist())
    )
    settings = {"axis": axis, "ignore_label": ignore_label, "function": normalization}
    return array_cost(
        "infogain_cost", name, [input, label, *given], coeff, arguments=fixed, **settings
    )


@layer_kind("infogain_cost")
class InfogainCost(ClassScores, Normalized):
    """The matrix is its third input, or else its arguments. It gets no gradient."""

    def setup(self) -> Spec:
        self.check_scores(most=3)
        self.check_normalization()
        classes, is_fed = self.layout[1], len(self.inputs) == 3
        size = self.real_input(2).size if is_fed else len(self.settings.arguments)
        if size != classes**2:
            raise self.error(f"needs a matrix of {classes} x {classes}, but has {size} values.")
        return Spec((1,))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        found, classes = self.positions(inputs), self.layout[1]
        given = (
            inputs[2].rows[0] if len(inputs) == 3 else np.array(self.settings.arguments, np.float32)
        )
        matrix = jax.lax.stop_gradient(jnp.reshape(given, (classes, classes)))
        rows = jnp.moveaxis(matrix[found.is_label.argmax(axis=2)], -1, 2)
        logs = jax.nn.log_softmax(found.scores, axis=2)
        logs = with_gradient_of(jnp.maximum(logs, math.log(_LEAST_PROBABILITY)), logs)
        terms = found.fault - (rows * logs).sum(axis=2, keepdims=True)
        return self.normalized(terms, found.counted, len(terms) * self.layout[0], run)


def log_loss_cost(
    input: Layer, label: Layer, name: str | None = None, *, coeff: float = 1.0
) -> Layer:
    """`-log(input[label])`, for rows of probabilities. One below 1e-20 counts as that."""
    return array_cost("log_loss_cost", name, [input, label], coeff)


@layer_kind("log_loss_cost")
class LogLossCost(ClassScores, CostKind):
    """All values of a row are its classes."""

    def setup(self) -> Spec:
        self.check_rows()
        return Spec((1,))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        found = self.positions(inputs)
        p = found.at_label(found.scores)
        terms = -jnp.log(with_gradient_of(jnp.maximum(p, _LEAST_PROBABILITY), p))
        return shares(terms + found.fault, len(terms), run)
