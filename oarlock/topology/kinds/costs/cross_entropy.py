"""Cross-entropies, over one class a row or over several."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import number
from oarlock.proto import LayerConfig
from oarlock.topology.builder.node import Layer, finish
from oarlock.topology.builder.scales import Scale, gives_logits, scale_of
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.evaluator import classification_error
from oarlock.topology.kinds.base import layer_error, layer_kind
from oarlock.topology.kinds.costs.base import PredictionCost, logistic_loss, start_cost
from oarlock.topology.kinds.costs.labels import (
    label_complaint,
    marked_classes,
    nan_unless_shares,
    pick,
)
from oarlock.topology.kinds.dense.ids import max_id

__all__ = [
    "classification_cost",
    "cross_entropy_cost",
    "cross_entropy_with_selfnorm_cost",
    "multi_binary_label_cross_entropy_cost",
    "soft_binary_class_cross_entropy_cost",
]


def _reads_logits(conf: LayerConfig, input: Layer, activations: Sequence[str], other: str) -> bool:
    """Whether `input` gives raw scores, rather than probabilities by one of `activations`."""
    if gives_logits(input, activations[0]):
        return True
    act = input._kind.conf.active_type
    if not act and input._kind.weights:
        return False
    if act not in activations:
        found = f"act={act!r}" if act else f"no activation ({input._kind.conf.type})"
        raise layer_error(
            conf,
            f"needs an input with act={activations[0]!r}, or the scores of a layer such as fc with "
            f"no activation, but its input has {found}.{other}",
        )
    return False


def _is_soft(label: Spec) -> bool:
    return label.declared and label.classes is None


def classification_cost(
    input: Layer,
    label: Layer,
    weight: Layer | None = None,
    name: str | None = None,
    *,
    coeff: float = 1.0,
) -> Layer:
    """Cross-entropy. It adds the metric `classification_error`.

    `label` is an integer, or a soft label: a dense vector with a probability for each class. The
    metric then takes the likeliest of those for the true class.

    `input` has `act="softmax"`, or gives raw scores. Either way the cost is computed from the
    scores, so it stays finite however wrong the prediction is.

    Args:
        input: Probabilities or logits, [batch, classes].
        label: The true classes, [batch], or their probabilities, [batch, classes].
        weight: A layer of size 1, which multiplies each sample's loss.
        name: The layer's name.
        coeff: Multiplies this loss in the sum of a model's losses.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, optimizer
        >>> logits = layer.fc(layer.data("x", data_type.dense_vector(3)), 2)
        >>> label = layer.data("label", data_type.integer_value(2))
        >>> model = topology.parse_network(layer.classification_cost(logits, label))
        >>> samples = [{"x": [0, 0, 0], "label": 0}, {"x": [0, 0, 0], "label": 1}]
        >>> result = SGDTrainer(optimizer.Adam()).test(samples, model, parameters.create(model))
        >>> round(result.cost, 4), result.metrics["classification_error"]  # log(2), and a half
        (0.6931, 0.5)
    """
    conf, inputs = start_cost("multi-class-cross-entropy", input, label, weight, name, coeff)
    other = " For probabilities that are made in another way, use cross_entropy_cost."
    if _reads_logits(conf, input, ["softmax"], other):
        conf.from_logits = True
    cost = finish(conf, inputs, "cost")
    truth = max_id(label) if _is_soft(cost._kind.inputs[1]) else label
    cost._evaluators = [classification_error(input, truth, weight=weight)]
    return cost


def cross_entropy_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """`-log(p[label])` for an `input` of probabilities, however made. It adds no metric.

    `label` may be soft, as for `classification_cost`.
    """
    conf, inputs = start_cost("multi-class-cross-entropy", input, label, weight, name, coeff)
    is_plain = input._kind.weights and not input._kind.conf.active_type
    if is_plain and scale_of(input) not in (Scale.SIGMOID, Scale.SOFTMAX):
        raise layer_error(
            conf, "needs probabilities, but its input gives raw scores. Use classification_cost."
        )
    return finish(conf, inputs, "cross_entropy")


@layer_kind("multi-class-cross-entropy")
class CrossEntropy(PredictionCost):
    """-log p[label], or for a soft label y the sum of -y log p."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        return label_complaint(prediction, label, dense=prediction.size > 1 and not label.sparse)

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        logits = self.logits(prediction, "softmax")
        if _is_soft(self.inputs[1]):
            y, valid = label.rows, nan_unless_shares(label.rows)
            if logits is None:
                return -valid * _times_log(y, prediction.rows)
            # A class that is masked by a score of -inf costs nothing if it has no share.
            logs = jax.nn.log_softmax(logits)
            return -valid * y * jnp.where((y == 0) & jnp.isneginf(logs), 0, logs)
        if logits is not None:
            return -pick(jax.nn.log_softmax(logits), self.ids(label))
        return -jnp.log(pick(prediction.rows, self.ids(label)))


def cross_entropy_with_selfnorm_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    softmax_selfnorm_alpha: float = 0.1,
    weight: Layer | None = None,
) -> Layer:
    """Cross-entropy, plus `softmax_selfnorm_alpha * log(Z) ** 2` for the normaliser Z.

    It teaches `exp(score)` to be a probability without a softmax. `input` gives raw scores, which
    is the stable way, or positive values such as those of `act="exponential"`.
    """
    type = "multi_class_cross_entropy_with_selfnorm"
    conf, inputs = start_cost(type, input, label, weight, name, coeff)
    conf.softmax_selfnorm_alpha = number("softmax_selfnorm_alpha", softmax_selfnorm_alpha, least=0)
    if _reads_logits(conf, input, ["exponential", "softrelu", "sigmoid", "softmax", ""], ""):
        conf.from_logits = True
    return finish(conf, inputs, "cross_entropy_with_selfnorm")


@layer_kind("multi_class_cross_entropy_with_selfnorm")
class SelfNormalizingCrossEntropy(CrossEntropy):
    """With Z = sum of p: -log p[label] + log Z + alpha * (log Z) ** 2."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        return label_complaint(prediction, label, dense=False)

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        if (logs := self._logarithms(prediction)) is not None:
            log_total = jax.nn.logsumexp(logs, axis=1, keepdims=True)
            entropy = -pick(jax.nn.log_softmax(logs), self.ids(label))
        else:
            log_total = jnp.log(prediction.rows.sum(axis=1, keepdims=True))
            entropy = log_total - jnp.log(pick(prediction.rows, self.ids(label)))
        return entropy + self.conf.softmax_selfnorm_alpha * jnp.square(log_total)

    def _logarithms(self, prediction: Value) -> jax.Array | None:
        """log p, where it can be had without p."""
        if self.conf.from_logits:
            return prediction.rows
        if (logits := self.logits(prediction, "softmax")) is not None:
            return jax.nn.log_softmax(logits)
        if (logits := self.logits(prediction, "sigmoid")) is not None:
            return -jax.nn.softplus(-logits)
        return None


def multi_binary_label_cross_entropy_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """Binary cross-entropy, summed over the classes, for samples that may have several.

    `input` has `act="sigmoid"`, or gives raw scores or other probabilities. `label` is one
    integer, a sparse set, or a dense vector from 0 to 1 whose values above 0.5 mark the classes.
    """
    conf, inputs = start_cost("multi_binary_label_cross_entropy", input, label, weight, name, coeff)
    if _reads_logits(conf, input, ["sigmoid", "softmax", ""], ""):
        conf.from_logits = True
    return finish(conf, inputs, "multi_binary_label_cross_entropy")


@layer_kind("multi_binary_label_cross_entropy")
class MultiLabelCrossEntropy(PredictionCost):
    """-log p for each class that the sample has, and -log(1 - p) for each other."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        return label_complaint(prediction, label, dense=True)

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        has, valid = marked_classes(label, self.inputs[0].size, f"Layer {self.conf.name!r}")
        if (logits := self.logits(prediction, "sigmoid")) is not None:
            return valid * jax.nn.softplus(jnp.where(has, -logits, logits))
        return -valid * jnp.log(jnp.where(has, prediction.rows, 1 - prediction.rows))


def soft_binary_class_cross_entropy_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """Binary cross-entropy, summed over the classes, with labels that are probabilities too.

    `input` has `act="sigmoid"`, or gives raw scores or other probabilities.
    """
    conf, inputs = start_cost("soft_binary_class_cross_entropy", input, label, weight, name, coeff)
    if _reads_logits(conf, input, ["sigmoid", "softmax", ""], ""):
        conf.from_logits = True
    return finish(conf, inputs, "soft_binary_class_cross_entropy")


@layer_kind("soft_binary_class_cross_entropy")
class SoftLabelCrossEntropy(PredictionCost):
    """-y log p - (1 - y) log(1 - p)."""

    def complaint(self, prediction: Spec, label: Spec) -> str | None:
        size = self.real_input(0).size
        if self.real_input(1, sparse=True).size != size:
            return (
                f"has a prediction of size {size} and a label of size {label.size}. They must be "
                "equal."
            )
        return None

    def terms(self, prediction: Value, label: Value) -> jax.Array:
        p, y = prediction.rows, label.rows
        valid = nan_unless_shares(y)
        if (logits := self.logits(prediction, "sigmoid")) is not None:
            return valid * logistic_loss(logits, y)
        return -valid * (_times_log(y, p) + _times_log(1 - y, 1 - p))


def _times_log(y: jax.Array, p: jax.Array) -> jax.Array:
    """y log p, with 0 log 0 = 0 in the gradient too."""
    return y * jnp.log(jnp.where((y == 0) & (p == 0), 1, p))
