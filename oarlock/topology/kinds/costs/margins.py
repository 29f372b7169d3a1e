"""Costs of one score a row: against a class, or against another score."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.builder.node import Layer, finish, one_layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import Run, layer_kind
from oarlock.topology.kinds.costs.base import (
    CoeffIgnoringCost,
    PredictionCost,
    clipped_logits,
    cost_config,
    logistic_loss,
    start_cost,
)
from oarlock.topology.kinds.costs.labels import (
    nan_unless_in_range,
    nan_unless_shares,
    weight_complaint,
)

__all__ = ["huber_classification_cost", "rank_cost"]


def huber_classification_cost(
    input: Layer,
    label: Layer,
    name: str | None = None,
    *,
    coeff: float = 1.0,
    weight: Layer | None = None,
) -> Layer:
    """The modified Huber cost of one score a sample, with a label of `integer_value(2)`."""
    conf, inputs = start_cost("huber_classification", input, label, weight, name, coeff)
    return finish(conf, inputs, "huber_classification_cost")


@layer_kind("huber_classification", "huber")
class HuberClassification(PredictionCost):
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


def rank_cost(
    left: Layer,
    right: Layer,
    label: Layer,
    weight: Layer | None = None,
    name: str | None = None,
    *,
    coeff: float = 1.0,
) -> Layer:
    """RankNet's cost of two scores: the cross-entropy of `sigmoid(left - right)`.

    `label` is 1 where `left` should be higher, 0 where `right` should, and 0.5 for a tie.
    """
    inputs = [one_layer(left, "left"), one_layer(right, "right"), one_layer(label, "label")]
    if weight is not None:
        inputs.append(one_layer(weight, "weight"))
    conf = cost_config("rank-cost", name, inputs, coeff)
    conf.unclipped_activation = True
    return finish(conf, inputs, "rank_cost")


@layer_kind("rank-cost")
class RankCost(CoeffIgnoringCost):
    """With o = a - b: log(1 + exp(o)) - y * o."""

    def setup(self) -> Spec:
        self.expect_inputs(3, 4)
        for index in (0, 1):
            if (size := self.real_input(index).size) != 1:
                raise self.error(
                    f"needs one score a row, but its {self.input_name(index)} has size {size}."
                )
        label = self.inputs[2]
        if label.size != 1 or label.classes not in (None, 2):
            raise self.error("needs a label of dense_vector(1) or integer_value(2).")
        if complaint := weight_complaint(self.inputs[3:]):
            raise self.error(complaint)
        return Spec((1,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        left, right, label, *weight = (each.rows.astype(jnp.float32) for each in inputs)
        costs = logistic_loss(clipped_logits(self.conf, left - right), label)
        costs *= nan_unless_shares(label)
        return costs * weight[0] if weight else costs
