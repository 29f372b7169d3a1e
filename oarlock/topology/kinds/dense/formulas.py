"""What the small layers share: each is a formula of dense rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax

from oarlock.proto.shapes import Shape
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value, as_rows
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight


def plain_layer(
    type: str, name: str | None, inputs: Mapping[str, Layer], prefix: str = "", **fields: Any
) -> Layer:
    """A layer with no weights and no activation. `inputs` go by the names of their arguments."""
    sources = [one_layer(value, argument) for argument, value in inputs.items()]
    conf = start(type, name, sources)
    for field, value in fields.items():
        setattr(conf, field, value)
    return finish(conf, sources, prefix or f"{type}_layer")


def with_bias(kind: LayerKind, output: Spec) -> Spec:
    """Declare a bias for `output` if the layer names one, and return `output`."""
    if kind.conf.bias_parameter_name:
        kind.weights[BIAS] = Weight((1, output.size))
    return output


def biased(kind: LayerKind, y: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
    """`y` plus the bias if there is one, in the shape of the layer's output."""
    y = as_rows(y) + weights[BIAS] if BIAS in weights else y
    return y.reshape(len(y), *kind.output.shape)


def expect_one_size(kind: LayerKind, first: int, second: int) -> None:
    """Refuse two inputs that differ in size."""
    if (a := kind.inputs[first].size) != (b := kind.inputs[second].size):
        raise kind.error(
            f"needs inputs of one size, but its {kind.input_name(first)} has {a} values and "
            f"its {kind.input_name(second)} has {b}."
        )


class Formula(LayerKind):
    """A function of `arity` real inputs, row by row.

    As in Paddle, most have no activation and no bias.

    Attributes:
        singular: Its value or gradient is not finite for some finite rows.
    """

    applies_activation = False
    arity: ClassVar[int] = 1
    singular: ClassVar[bool] = False

    def setup(self) -> Spec:
        self.expect_inputs(self.arity)
        output = Spec(self.shape(*(self.real_input(at) for at in range(self.arity))))
        return with_bias(self, output) if self.applies_activation else output

    def shape(self, *specs: Spec) -> Shape:
        """Check the inputs, declare any weights, and return the shape of a row of the output."""
        return specs[0].shape

    @abstractmethod
    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        """The output before its bias, from [rows, size] matrices and the weights by slot."""

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array | Value:
        rows = [x.rows for x in inputs]
        if self.singular and inputs[0].levels:
            rows = [inputs[0].levels[-1].ones_if_empty(each) for each in rows]
        return biased(self, self.compute(*rows, **weights), weights)

    def expect_one_value(self, index: int) -> None:
        """Refuse an input that is not one number a row."""
        if (size := self.inputs[index].size) != 1:
            raise self.error(
                f"needs one value a row from its {self.input_name(index)}, which has {size}."
            )
