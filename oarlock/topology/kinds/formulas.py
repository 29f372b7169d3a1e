"""What the small layers share: each is a formula of dense rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax

from oarlock.proto.shapes import Shape
from oarlock.topology.kind import LayerKind, Run
from oarlock.topology.node import Layer, finish, one_layer, start
from oarlock.topology.values import Spec, Value


def plain_layer(
    type: str, name: str | None, inputs: Mapping[str, Layer], prefix: str = "", **fields: Any
) -> Layer:
    """A layer with no weights and no activation. `inputs` go by the names of their arguments."""
    sources = [one_layer(value, argument) for argument, value in inputs.items()]
    conf = start(type, name, sources)
    for field, value in fields.items():
        setattr(conf, field, value)
    return finish(conf, sources, prefix or f"{type}_layer")


class Formula(LayerKind):
    """A function of `arity` real inputs, row by row. As in Paddle, most have no activation."""

    applies_activation = False
    arity: ClassVar[int] = 1

    def setup(self) -> Spec:
        self.expect_inputs(self.arity)
        return Spec(self.shape(*(self.real_input(at) for at in range(self.arity))))

    def shape(self, *specs: Spec) -> Shape:
        """Check the inputs, declare any weights, and return the shape of a row of the output."""
        return specs[0].shape

    @abstractmethod
    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        """The output's values, from [rows, size] matrices and the weights by slot."""

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        y = self.compute(*(x.rows for x in inputs), **weights)
        return y.reshape(len(y), *self.output.shape)

    def expect_one_value(self, index: int) -> None:
        """Refuse an input that is not one number a row."""
        if (size := self.inputs[index].size) != 1:
            raise self.error(
                f"needs one value a row from its {self.input_name(index)}, which has {size}."
            )

    def expect_one_size(self, first: int, second: int) -> None:
        """Refuse two inputs that differ in size."""
        if (a := self.inputs[first].size) != (b := self.inputs[second].size):
            raise self.error(
                f"needs inputs of one size, but its {self.input_name(first)} has {a} values and "
                f"its {self.input_name(second)} has {b}."
            )
