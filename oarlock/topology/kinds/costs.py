"""Costs. Each gives one value a row, times that row's weight if it has one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import number
from oarlock.proto import LayerConfig
from oarlock.topology.evaluator import classification_error
from oarlock.topology.kind import CostKind, Run, layer_error, layer_kind
from oarlock.topology.labels import (
    dense_labels,
    label_complaint,
    nan_unless_in_range,
    pick,
    weight_complaint,
)
from oarlock.topology.node import Layer, finish, one_layer, start
from oarlock.topology.values import Spec, Value, as_rows

__all__ = [
    "classification_cost",
    "cross_entropy_cost",
    "huber_classification_cost",
    "huber_regression_cost",
    "multi_binary_label_cross_entropy_cost",
    "square_error_cost",
]


def _start_cost(
    type: str, input: Layer, label: Layer, weight: Layer | None, name: str | None, coeff: float
) -> tuple[LayerConfig, list[Layer]]:
    inputs = [one_layer(input), one_layer(label, "label")]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    conf = start(type, name, inputs)
    conf.coeff = number("coeff", coeff)
    if conf.coeff != 1:
        conf.coeff_scales_value = True
    return conf, inputs


def _reads_logits(conf: LayerConfig, input: Layer, activations: Sequence[str], other: str) -> bool:
    """Whether `input` gives raw scores, rather than probabilities by one of `activations`.

    Without an activation, only a layer with weights is sure to give scores: the sum of two
    softmaxes, say, has no activation either.
    """
    act = input._kind.conf.active_type
    if not act and input._kind.weights:
        return True
    if act not in activations:
        found = f"act={act!r}" if act else f"no activation ({input._kind.conf.type})"
        raise layer_error(
            conf,
            f"needs an input with act={activations[0]!r}, or the scores of a layer such as fc with "
            f"no activation, but its input has {found}.{other}",
        )
    return False


class _PredictionCost(CostKind):
    """A cost of a prediction, a label and perhaps a weight."""

    def setup(self) -> Spec:
        self.expect_inputs(2, 3)
        if complaint := self.complaint(*self.inputs[:2]) or weight_complaint(self.inputs[2:]):
            raise self.error(complaint)
        return Spec((1,))

    @abstractmethod
    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        """What is wrong with these inputs, if anything."""

    @abstractmethod
    def terms(self, prediction: Value, label: Value) -> jax.Array:
        """[samples, n] values, whose sum over each row is that sample's cost."""

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        costs = self.terms(*inputs[:2]).sum(axis=1, keepdims=True)
        return costs * inputs[2].rows if len(inputs) == 3 else costs

    def logits(self, prediction: Value, activation: str) -> jax.Array | None:
        """The rows from which `activation` makes the predicted probabilities, where known."""
        if self.conf.from_logits:
            return prediction.rows
        if prediction.logits and prediction.logits[0] == activation:
            return as_rows(prediction.logits[1])
        return None

    def ids(self, label: Value) -> jax.Array:
        """The labels, which a config with no data types cannot promise to be integers."""
        if not label.holds_ids:
            raise self.error(
                f"needs integer labels. Give its {self.input_name(1)} an integer_value type in "
                "data_types."
            )
        return jnp.asarray(label.data)


def classification_cost(
    input: Layer,
    label: Layer,
    weight: Layer | None = None,
    name: str | None = None,
    *,
    coeff: float = 1.0,
) -> Layer:
    """Cross-entropy with an integer label. It adds the metric `classification_error`.

    `input` has `act="softmax"`, or gives raw scores. Either way the cost is computed from the
    scores, so it stays finite however wrong the prediction is.
    """
    conf, inputs = _start_cost("multi-class-cross-entropy", input, label, weight, name, coeff)
    other = " For probabilities that are made in another way, use cross_entropy_cost."
    if _reads_logits(conf, input, ["softmax"], other):
        conf.from_logits = True
    cost = finish(conf, inputs, "cost")
    cost._evaluators = [classification_error(input, label, weight=weight)]
    return cost


def cross_entropy_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """`-log(p[label])` for an `input` of probabilities, however made. It adds no metric."""
    conf, inputs = _start_cost("multi-class-cross-entropy", input, label, weight, name, coeff)
    if not input._kind.conf.active_type and input._kind.weights:
        raise layer_error(
            conf, "needs probabilities, but its input gives raw scores. Use classification_cost."
        )
    return finish(conf, inputs, "cross_entropy")


@layer_kind("multi-class-cross-entropy")
class CrossEntropy(_PredictionCost):
    """-log p[label]."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        return label_complaint(prediction, label, dense=False)

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        if (logits := self.logits(prediction, "softmax")) is not None:
            return -pick(jax.nn.log_softmax(logits), self.ids(label))
        return -jnp.log(pick(prediction.rows, self.ids(label)))


def multi_binary_label_cross_entropy_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """Binary cross-entropy, summed over the classes, for samples that may have several.

    `input` has `act="sigmoid"`, or gives raw scores or other probabilities. `label` is a dense
    vector, in which values above 0.5 mark the classes, or one integer.
    """
    conf, inputs = _start_cost(
        "multi_binary_label_cross_entropy", input, label, weight, name, coeff
    )
    if _reads_logits(conf, input, ["sigmoid", "softmax", ""], ""):
        conf.from_logits = True
    return finish(conf, inputs, "multi_binary_label_cross_entropy")


@layer_kind("multi_binary_label_cross_entropy")
class MultiLabelCrossEntropy(_PredictionCost):
    """-log p for each class that the sample has, and -log(1 - p) for each other."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        return label_complaint(prediction, label, dense=True)

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        classes = self.inputs[0].size
        if label.holds_ids:
            has = jnp.arange(classes)[None] == label.rows
            valid = nan_unless_in_range(label.data, classes)
        else:
            has = dense_labels(label, classes, f"Layer {self.conf.name!r}") > 0.5
            valid = jnp.where(jnp.isnan(label.rows), label.rows, 1)
        if (logits := self.logits(prediction, "sigmoid")) is not None:
            return valid * jax.nn.softplus(jnp.where(has, -logits, logits))
        return -valid * jnp.log(jnp.where(has, prediction.rows, 1 - prediction.rows))


class _RegressionCost(_PredictionCost):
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
    """The sum of squared differences over a sample's values, with no factor of one half."""
    conf, inputs = _start_cost("square_error", input, label, weight, name, coeff)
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
    conf, inputs = _start_cost("huber_regression", input, label, weight, name, coeff)
    conf.delta = number("delta", delta, above=0)
    return finish(conf, inputs, "huber_regression_cost")


@layer_kind("huber_regression")
class HuberRegression(_RegressionCost):
    """With d = |p - y|: d ** 2 / 2 up to delta, and delta * (d - delta / 2) beyond."""

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        delta, distance = self.conf.delta, jnp.abs(prediction.rows - label.rows)
        return jnp.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2))


def huber_classification_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """The modified Huber cost of one score a sample, with a label of `integer_value(2)`."""
    conf, inputs = _start_cost("huber_classification", input, label, weight, name, coeff)
    return finish(conf, inputs, "huber_classification_cost")


@layer_kind("huber_classification", "huber")
class HuberClassification(_PredictionCost):
    """With m = p * (2y - 1): -4m below -1, (1 - m) ** 2 below 1, and 0 from there."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        if self.real_input(0).size != 1 or (label.declared and label.classes != 2):
            return "needs a prediction of size 1 and a label of integer_value(2)."
        return None

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        ids = self.ids(label)
        signs = (2 * ids[:, None] - 1).astype(jnp.float32) * nan_unless_in_range(ids, 2)
        margin = prediction.rows * signs
        return jnp.where(margin < -1, -4 * margin, jnp.square(jax.nn.relu(1 - margin)))
