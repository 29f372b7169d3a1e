"""Matrix products and table look-ups on arrays of any number of axes."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, as_ids, with_settings
from oarlock.topology.kinds.base import BIAS, Run, Weight, layer_kind

__all__ = ["embed_array", "inner_product"]

Weights = Mapping[str, jax.Array]


def inner_product(
    input: Layer,
    size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    axis: int = 1,
    transposed: bool = False,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """`fc` of the axes from `axis` on, with earlier axes kept.

    The weight is [size, inputs], or with `transposed` [inputs, size].
    """
    inputs = [one_layer(input)]
    conf = start("inner_product", name, inputs, act, layer_attr)
    with_settings(conf, size=size, axis=axis, transposed=transposed)
    return finish(conf, inputs, "inner_product", {"w0": param_attr}, bias_attr)


class _Biased(ArrayKind):
    """Its output's last axis has `size` values, and a bias."""

    def ending_in_size(self, *leading: int) -> Spec:
        self.positive(size=self.settings.size)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, self.settings.size))
        return Spec((*leading, self.settings.size))

    def finished(self, rows: jax.Array, weights: Weights) -> jax.Array:
        return (rows + weights[BIAS] if BIAS in weights else rows).reshape(-1, *self.output.shape)


@layer_kind("inner_product")
class InnerProduct(_Biased):
    """y = x @ w.T + b."""

    applies_activation = True

    def setup(self) -> Spec:
        self.expect_inputs(1)
        shape, kept = self.real_input(0).shape, self.checked_axis() - 1
        self.width, size = math.prod(shape[kept:]), self.settings.size
        matrix = (self.width, size) if self.settings.transposed else (size, self.width)
        self.weights["w0"] = Weight(matrix, std=self.width**-0.5)
        return self.ending_in_size(*shape[:kept])

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        w = weights["w0"] if self.settings.transposed else weights["w0"].T
        x = inputs[0].data.reshape(-1, self.width)
        return self.finished(run.product(jnp.matmul, x, w), weights)


def embed_array(
    input: Layer,
    num_classes: int,
    size: int,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = False,
) -> Layer:
    """For each id in an array, its row of a [num_classes, size] table, on a new last axis.

    Real numbers are truncated. An id outside the table gives NaN.
    """
    inputs = [one_layer(input)]
    conf = with_settings(start("embed_array", name, inputs), num_classes=num_classes, size=size)
    return finish(conf, inputs, "embed_array", {"w0": param_attr}, bias_attr)


@layer_kind("embed_array")
class EmbedArray(_Biased):
    """y = w[x] + b."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.labels_input(0, self.inputs[0].size)
        classes, size = self.settings.num_classes, self.settings.size
        self.positive(num_classes=classes, size=size)
        self.weights["w0"] = Weight((classes, size), std=size**-0.5)
        return self.ending_in_size(*self.inputs[0].shape)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> jax.Array:
        ids = as_ids(inputs[0].data).ravel()
        # A negative id would count from the end.
        ids = jnp.where(ids < 0, self.settings.num_classes, ids)
        return self.finished(jnp.take(weights["w0"], ids, axis=0, mode="fill"), weights)
