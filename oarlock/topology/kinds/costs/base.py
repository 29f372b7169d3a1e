"""What the costs share."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from oarlock.base.checks import number
from oarlock.proto import LayerConfig
from oarlock.topology.builder.node import Layer, one_layer, start
from oarlock.topology.compiler.values import Spec, Value, as_rows
from oarlock.topology.inputs.ragged import SparseRows, along
from oarlock.topology.kinds.base import CostKind, Run
from oarlock.topology.kinds.costs.labels import (
    weight_complaint,
)

_PADDLES_LARGEST_LOGIT = 40


def cost_config(type: str, name: str | None, inputs: Sequence[Layer], coeff: float) -> LayerConfig:
    """A cost's message, whose `coeff` scales the reported value as well as the gradient."""
    conf = start(type, name, inputs)
    conf.coeff = number("coeff", coeff)
    if conf.coeff != 1:
        conf.coeff_scales_value = True
    return conf


def start_cost(
    type: str, input: Layer, label: Layer, weight: Layer | None, name: str | None, coeff: float
) -> tuple[LayerConfig, list[Layer]]:
    """The message and the inputs of a `PredictionCost`."""
    inputs = [one_layer(input), one_layer(label, "label")]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    return cost_config(type, name, inputs, coeff), inputs


def logistic_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The cross-entropy of sigmoid(logits), in a form in which nothing cancels."""
    return targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)


def clipped_logits(conf: LayerConfig, logits: jax.Array) -> jax.Array:
    """Paddle's clip, which bounds a cost's value and lets its gradient through."""
    if conf.unclipped_activation:
        return logits
    fixed = jax.lax.stop_gradient(logits)
    return jnp.clip(fixed, -_PADDLES_LARGEST_LOGIT, _PADDLES_LARGEST_LOGIT) + (logits - fixed)


class CoeffIgnoringCost(CostKind):
    """A cost whose `coeff` Paddle ignores. Here it counts only with `coeff_scales_value`."""

    def __init__(self, conf: LayerConfig, inputs: Sequence[Spec]) -> None:
        if conf.coeff != 1 and not conf.coeff_scales_value:
            conf = copy.deepcopy(conf)
            conf.coeff = 1
        super().__init__(conf, inputs)


def _without_padding(value: Value) -> Value:
    """With constants as padding, whose cost may be infinite without harm to the gradient.

    The cost of a row of padding need not be that of a real one: a sparse label has no entries
    there, and a batch of empty sequences has no row to repeat.
    """
    if not value.levels or isinstance(value.data, SparseRows) or value.holds_ids:
        return value
    return replace(value, data=jnp.where(along(value.valid, value.data), value.data, 1))


class PredictionCost(CostKind):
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
        inputs = [_without_padding(each) for each in inputs]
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
