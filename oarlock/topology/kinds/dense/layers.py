"""Layers that combine whole samples: fc, addto, concat and dropout."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, layers, one_layer, start
from oarlock.topology.compiler.lookups import times
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.mixed.layers import concat_of_projections
from oarlock.topology.kinds.mixed.terms import Term

__all__ = ["addto", "concat", "dropout", "fc"]


def fc(
    input: Layer | Sequence[Layer],
    size: int,
    act: str | None = None,
    name: str | None = None,
    *,
    param_attr: Param | Sequence[Param | None] | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """A fully connected (dense, linear) layer: `act(x @ w + b)`.

    It takes [batch, input size] to [batch, size], and a sequence step by step. Images are
    flattened. The pool has `w` as `_<name>.w0`, of shape [input size, size], and `b` as
    `_<name>.wbias`, of shape [1, size].

    Args:
        input: A layer, or a list of them. Each has its own matrix, and the products are summed.
        size: The number of outputs.
        act: The activation, such as "relu", "tanh" or "softmax". None is linear.
        name: The layer's name.
        param_attr: An `attr.Param` for all matrices, or a list with one for each.
        bias_attr: An `attr.Param` for the bias, or False to leave it out.
        layer_attr: An `attr.Extra`, as for dropout.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, act="relu", name="hidden"))
        >>> parameters.create(model)
        <ParameterPool '_hidden.w0': (3, 2), '_hidden.wbias': (1, 2)>
    """
    inputs = layers(input)
    conf = start("fc", name, inputs, act, layer_attr)
    conf.size = whole_number("size", size, most=2**31 - 1)
    attrs = param_attr if isinstance(param_attr, Sequence) else [param_attr] * len(inputs)
    if len(attrs) != len(inputs):
        raise ArgumentError(f"param_attr needs one attr.Param for each of {len(inputs)} input(s).")
    by_slot = {f"w{at}": attr for at, attr in enumerate(attrs)}
    return finish(conf, inputs, "fc_layer", by_slot, bias_attr)


@layer_kind("fc")
class FullyConnected(LayerKind):
    """y = sum of x_i @ w_i, plus b, with w_i of shape [x_i.size, size]."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        size = self.conf.size
        if size < 1:
            raise self.error("needs a size of at least 1.")
        widths = [self.real_input(at, sparse=True).size for at in range(len(self.inputs))]
        for at, width in enumerate(widths):
            self.weights[f"w{at}"] = Weight((width, size), std=sum(widths) ** -0.5)
            if self.inputs[at].sparse:
                self.lookups[f"w{at}"] = at
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, size))
        return Spec((size,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        def product(x: Value, w: jax.Array, is_dense: bool) -> jax.Array:
            return run.product(jnp.matmul, x.rows, w) if is_dense else times(x.data, w)

        first, *rest = (
            product(x, weights[f"w{at}"], not self.inputs[at].sparse) for at, x in enumerate(inputs)
        )
        y = sum(rest, first)
        return y + weights[BIAS] if BIAS in weights else y


def addto(
    input: Layer | Sequence[Layer],
    act: str | None = None,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """The sum of inputs of one size. It has a bias only if `bias_attr` is given."""
    inputs = layers(input)
    conf = start("addto", name, inputs, act, layer_attr)
    return finish(conf, inputs, "addto", bias_attr=False if bias_attr is None else bias_attr)


def dropout(input: Layer, dropout_rate: float, name: str | None = None) -> Layer:
    """In training, zero each value with probability `dropout_rate`, and scale up the others.

    Tests and `infer` pass the values on unchanged.

    Args:
        input: Any layer. The output has its shape.
        dropout_rate: From 0 to below 1.
        name: The layer's name.

    Example:
        >>> import numpy as np
        >>> from oarlock import infer, parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.dropout(x, 0.5))
        >>> infer(model, parameters.create(model), np.ones((1, 3)))
        array([[1., 1., 1.]], dtype=float32)
    """
    inputs = [one_layer(input)]
    conf = start("addto", name, inputs, layer_attr=Extra(drop_rate=dropout_rate))
    return finish(conf, inputs, "dropout")


@layer_kind("addto")
class AddTo(LayerKind):
    """y = sum of x_i, plus b. The sum of an image and a flat vector is an image."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        specs = [self.real_input(at) for at in range(len(self.inputs))]
        widest = max(specs, key=lambda spec: len(spec.shape))
        for at, spec in enumerate(specs):
            if spec.shape not in (widest.shape, (widest.size,)):
                raise self.error(
                    f"adds inputs of one shape, but its {self.input_name(specs.index(widest))} has "
                    f"shape {widest.shape} and its {self.input_name(at)} has shape {spec.shape}."
                )
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, widest.size))
        return Spec(widest.shape)

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        terms = [*(x.data for x in inputs), *weights.values()]
        first, *rest = (term.reshape(len(term), *self.output.shape) for term in terms)
        return sum(rest, first)


def concat(
    input: Sequence[Layer] | Sequence[Term],
    act: str | None = None,
    name: str | None = None,
    *,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """The inputs side by side. Images of one height and width are joined along their channels.

    The inputs may be projections instead of layers, and then a `bias_attr` gives a bias.
    """
    given = input if isinstance(input, list | tuple) else [input]
    if any(isinstance(each, Term) for each in given):
        return concat_of_projections(given, act, name, bias_attr, layer_attr)
    if bias_attr:
        raise ArgumentError("Only a concat of projections takes a bias_attr. Use layer.addto.")
    inputs = [one_layer(each) for each in given]
    return finish(start("concat", name, inputs, act, layer_attr), inputs, "concat")


@layer_kind("concat")
class Concat(LayerKind):
    """Each sample's flattened inputs, one after another."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        specs = [self.real_input(at) for at in range(len(self.inputs))]
        if len({spec.shape[1:] for spec in specs}) == 1 and len(specs[0].shape) > 1:
            return Spec((sum(spec.shape[0] for spec in specs), *specs[0].shape[1:]))
        return Spec((sum(spec.size for spec in specs),))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        images = len(self.output.shape) > 1
        return jnp.concatenate([x.data if images else x.rows for x in inputs], axis=1)
