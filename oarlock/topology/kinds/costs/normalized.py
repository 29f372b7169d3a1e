"""Caffe's costs: sums over arrays of any shape, each with a divisor of its own.

A sample's value is its share of the batch's cost, so that their mean is that cost.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.builder.node import Layer, finish, layers
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, as_ids, with_settings
from oarlock.topology.kinds.base import CostKind, Run, layer_kind
from oarlock.topology.kinds.costs.base import cost_config, logistic_loss
from oarlock.topology.kinds.costs.class_scores import (
    ClassScores,
    ignored_label,
    not_ignored,
    shares,
)
from oarlock.topology.kinds.costs.labels import LabelRange, LabelReader
from oarlock.topology.kinds.dense.formulas import expect_one_size

__all__ = [
    "batch_sum_cost",
    "contrastive_cost",
    "euclidean_cost",
    "hinge_cost",
    "sigmoid_cost",
    "softmax_cost",
]

Weights = Mapping[str, jax.Array]

NORMALIZATIONS = ("full", "valid", "batch_size", "none")
# -log of the smallest normal float32.
_LARGEST_TERM = 87.33654475
_NEAR_ZERO = 1e-4
_VALID = "valid"


def array_cost(
    type: str, name: str | None, given: Sequence[Layer], coeff: float, **settings: Any
) -> Layer:
    """A cost whose settings are in `array_conf`."""
    inputs = layers(given)
    conf = with_settings(cost_config(type, name, inputs, coeff), **settings)
    if conf.array_conf.function == "valid" and conf.array_conf.HasField("ignore_label"):
        conf.weighs_by_valid_labels = True
    return finish(conf, inputs, type)


def with_gradient_of(value: jax.Array, other: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `other`."""
    return jax.lax.stop_gradient(value) + (other - jax.lax.stop_gradient(other))


class Normalized(ArrayKind, CostKind):
    """Its `function` says what the sum is divided by."""

    outputs_shares = True

    @property
    def has_own_normaliser(self) -> bool:
        return self.conf.weighs_by_valid_labels

    def check_normalization(self) -> None:
        self.chosen(dict.fromkeys(NORMALIZATIONS))

    def normalized(self, terms: jax.Array, counted: jax.Array, outer: int, run: Run) -> Value:
        divisors: tuple[Any, ...] = terms.size, counted.sum(), outer, 1
        divisor = divisors[NORMALIZATIONS.index(self.settings.function)]
        y = shares(jnp.where(counted, terms, 0), divisor, run)
        if not self.has_own_normaliser:
            return Value(y)
        return Value(y, extras={_VALID: shares(counted.astype(y.dtype), counted.size, run)})

    def total(self, value: Value, run: Run) -> tuple[jax.Array, jax.Array | float]:
        """A sample counts by the fraction of its labels that is valid, so a whole one counts 1."""
        if not self.has_own_normaliser:
            return super().total(value, run)
        valid = value.extras[_VALID].sum()
        return value.data.mean() * valid, valid


def softmax_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    axis: int = 1,
    ignore_label: int | None = None,
    normalization: str = "valid",
    coeff: float = 1.0,
) -> Layer:
    """The cross-entropy of a softmax along `axis`, with a label for each other position.

    The sum is divided by the number of all positions ("full"), of those not ignored ("valid"), of
    those before the class axis ("batch_size"), or by nothing ("none"). With "valid", each such
    position counts alike also in an accumulated update, a pass and a test.
    """
    settings = {"axis": axis, "ignore_label": ignore_label, "function": normalization}
    cost = array_cost("softmax_cost", name, [input, label], coeff, **settings)
    cost._kind.conf.unclipped_activation = True
    return cost


@layer_kind("softmax_cost")
class SoftmaxCost(ClassScores, Normalized):
    """In a net of Caffe a term's value is capped, and its gradient is not."""

    def setup(self) -> Spec:
        self.check_scores()
        self.check_normalization()
        return Spec((1,))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        found = self.positions(inputs)
        terms = -found.at_label(jax.nn.log_softmax(found.scores, axis=2))
        if not self.conf.unclipped_activation:
            terms = with_gradient_of(jnp.minimum(terms, _LARGEST_TERM), terms)
        return self.normalized(terms + found.fault, found.counted, len(terms) * self.layout[0], run)


def sigmoid_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    ignore_label: int | None = None,
    normalization: str = "batch_size",
    coeff: float = 1.0,
) -> Layer:
    """The cross-entropy of each value's sigmoid and its target. Options are `softmax_cost`'s."""
    settings = {"ignore_label": ignore_label, "function": normalization}
    return array_cost("sigmoid_cost", name, [input, label], coeff, **settings)


@layer_kind("sigmoid_cost")
class SigmoidCost(Normalized, LabelReader):
    """The targets get no gradient. A net of Caffe has the option `any_targets`."""

    def setup(self) -> Spec:
        self.expect_inputs(2)
        self.refuse_sequences()
        self.labels_input(1, self.real_input(0).size)
        self.check_normalization()
        return Spec((1,))

    def label_range(self) -> LabelRange | None:
        if self.options.get("any_targets"):
            return None
        return LabelRange(self.subject, None, ignored_label(self))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        targets = jax.lax.stop_gradient(inputs[1].rows)
        terms = logistic_loss(inputs[0].rows, targets)
        return self.normalized(terms, not_ignored(self, as_ids(targets)), len(terms), run)


def hinge_cost(
    input: Layer, label: Layer, name: str | None = None, *, norm: str = "l1", coeff: float = 1.0
) -> Layer:
    """The sum over classes of `max(0, 1 - s * x)`, with `s` 1 for the label and else -1.

    With the norm "l2", each term is squared.
    """
    return array_cost("hinge_cost", name, [input, label], coeff, function=norm)


@layer_kind("hinge_cost")
class HingeCost(ClassScores, CostKind):
    """All values of a row are its classes."""

    def setup(self) -> Spec:
        self.check_rows()
        self.power = self.chosen({"l1": 1, "l2": 2})
        return Spec((1,))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        found = self.positions(inputs)
        margins = jax.nn.relu(1 - jnp.where(found.is_label, found.scores, -found.scores))
        return shares(margins**self.power + found.fault, len(margins), run)


def euclidean_cost(a: Layer, b: Layer, name: str | None = None, *, coeff: float = 1.0) -> Layer:
    """Half the squared distance between rows of one size, whatever their shapes."""
    return array_cost("euclidean_cost", name, [a, b], coeff)


class _Distance(ArrayKind, CostKind):
    """A cost of the distance between its first two inputs."""

    def check_pair(self, count: int) -> Spec:
        self.expect_inputs(count)
        self.refuse_sequences()
        self.real_input(0), self.real_input(1)
        expect_one_size(self, 0, 1)
        return Spec((1,))

    def squared(self, inputs: Sequence[Value]) -> jax.Array:
        return jnp.square(inputs[0].rows - inputs[1].rows).sum(axis=1, keepdims=True)


@layer_kind("euclidean_cost")
class EuclideanCost(_Distance):
    """Both inputs get a gradient."""

    def setup(self) -> Spec:
        return self.check_pair(2)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return shares(self.squared(inputs), 2 * len(inputs[0].data), run)


def contrastive_cost(
    a: Layer,
    b: Layer,
    similar: Layer,
    name: str | None = None,
    *,
    margin: float = 1.0,
    legacy: bool = False,
    coeff: float = 1.0,
) -> Layer:
    """Half of `d**2` for a similar pair at distance `d`, and else of `max(margin - d, 0)**2`.

    With `legacy`, the latter is `max(margin - d**2, 0)`.
    """
    settings = {"arguments": [margin], "function": "squared" if legacy else "distance"}
    return array_cost("contrastive_cost", name, [a, b, similar], coeff, **settings)


@layer_kind("contrastive_cost")
class ContrastiveCost(_Distance):
    """As in Caffe, the gradient divides by a little more than the distance, to be finite at 0."""

    def setup(self) -> Spec:
        output = self.check_pair(3)
        self.labels_input(2, 1)
        self.legacy = self.chosen({"distance": False, "squared": True})
        if len(self.settings.arguments) != 1:
            raise self.error("needs one margin.")
        return output

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        squared, (margin,) = self.squared(inputs), self.settings.arguments
        if self.legacy:
            apart = jax.nn.relu(margin - squared)
        else:
            distance = jnp.sqrt(jax.lax.stop_gradient(squared))
            short = jax.nn.relu(margin - distance)
            apart = with_gradient_of(short**2, -short / (distance + _NEAR_ZERO) * squared)
        terms = jnp.where(as_ids(inputs[2].rows) != 0, squared, apart)
        return shares(terms, 2 * len(terms), run)


def batch_sum_cost(input: Layer, name: str | None = None, *, coeff: float = 1.0) -> Layer:
    """The sum of all values in the batch, which unlike `sum_cost` grows with the batch."""
    return array_cost("batch_sum_cost", name, [input], coeff)


@layer_kind("batch_sum_cost")
class BatchSumCost(ArrayKind, CostKind):
    """Divided by nothing."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.refuse_sequences()
        self.real_input(0)
        return Spec((1,))

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        return shares(inputs[0].data, 1, run)
