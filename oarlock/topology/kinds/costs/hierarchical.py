"""The hierarchical sigmoid, whose work grows with the logarithm of the number of classes."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, layers, one_layer, spec_of
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import BIAS, Run, Weight, layer_kind
from oarlock.topology.kinds.costs.base import (
    CoeffIgnoringCost,
    clipped_logits,
    cost_config,
    logistic_loss,
)
from oarlock.topology.kinds.costs.labels import (
    label_ids,
    nan_unless_in_range,
)

__all__ = ["hsigmoid"]


_MOST_CLASSES = 2**30  # A leaf's number, up to twice this, must fit in an int32.


def hsigmoid(
    input: Layer | Sequence[Layer],
    label: Layer,
    num_classes: int | None = None,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
    param_attr: Param | Sequence[Param | None] | None = None,
    coeff: float = 1.0,
) -> Layer:
    """The cross-entropy of the turns on the way to `label` in a balanced tree of the classes.

    It takes the place of both the last `fc` and its cost. `num_classes` defaults to the label's.
    """
    features = layers(input)
    inputs = [*features, one_layer(label, "label")]
    conf = cost_config("hsigmoid", name, inputs, coeff)
    conf.unclipped_activation = True
    if num_classes is not None:
        conf.num_classes = whole_number("num_classes", num_classes, 2, _MOST_CLASSES)
    elif classes := spec_of(label).classes:
        conf.num_classes = classes
    attrs = param_attr if isinstance(param_attr, Sequence) else [param_attr] * len(features)
    if len(attrs) != len(features):
        raise ArgumentError(
            f"param_attr needs one attr.Param for each of {len(features)} input(s)."
        )
    by_slot = {f"w{at}": attr for at, attr in enumerate(attrs)}
    return finish(conf, inputs, "hsigmoid", by_slot, bias_attr)


@layer_kind("hsigmoid")
class HierarchicalSigmoid(CoeffIgnoringCost):
    """Class y of K is node y + K of a heap, whose inner nodes 1 to K - 1 have a row of each w_i.

    In a config of Paddle, a leaf that is one level short of the deepest adds a constant log 2.
    """

    def setup(self) -> Spec:
        self.expect_inputs(2, math.inf)
        classes, label = self.conf.num_classes, self.inputs[-1]
        if label.declared and self.id_input(len(self.inputs) - 1) != classes:
            raise self.error(
                f"has num_classes {classes}, but its label is integer_value({label.classes}). "
                "They must be equal."
            )
        if not 2 <= classes <= _MOST_CLASSES:
            raise self.error(f"has num_classes {classes}, which must be from 2 to {_MOST_CLASSES}.")
        widths = [self.real_input(at).size for at in range(len(self.inputs) - 1)]
        for at, width in enumerate(widths):
            self.weights[f"w{at}"] = Weight((classes - 1, width), std=sum(widths) ** -0.5)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, classes - 1))
        return Spec((1,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        *features, label = inputs
        classes, ids = self.conf.num_classes, label_ids(label, self.subject)
        path = (ids[:, None] + classes) >> jnp.arange((classes - 1).bit_length())[None]
        parents = path >> 1
        rows = jnp.clip(parents - 1, 0, classes - 2)
        logits = weights[BIAS][0, rows] if BIAS in weights else jnp.zeros(rows.shape, jnp.float32)
        for at, x in enumerate(features):
            logits += (weights[f"w{at}"][rows] * x.rows[:, None]).sum(axis=2)
        logits = clipped_logits(self.conf, jnp.where(parents > 0, logits, 0))
        costs = logistic_loss(logits, (path & 1).astype(jnp.float32))
        if self.conf.unclipped_activation:
            costs = jnp.where(parents > 0, costs, 0)
        return costs.sum(axis=1, keepdims=True) * nan_unless_in_range(ids, classes)
