"""Sums of projections, and the embedding layer, which is one."""

import math
from collections.abc import Mapping, Sequence

import jax

from oarlock.base.checks import whole_number
from oarlock.topology.attr import Extra, Param
from oarlock.topology.kind import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.node import Layer, finish, one_layer, start
from oarlock.topology.tables import look_up, times
from oarlock.topology.values import Spec, Value

__all__ = ["embedding"]


def embedding(
    input: Layer,
    size: int,
    name: str | None = None,
    *,
    param_attr: Param | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Each integer's row of a [classes, size] table."""
    inputs = [one_layer(input)]
    conf = start("mixed", name, inputs, layer_attr=layer_attr)
    projection = conf.inputs[0].proj_conf
    projection.type, projection.name = "table", "table"
    projection.input_size = input._kind.output.classes or input.size
    projection.output_size = conf.size = whole_number("size", size, most=2**31 - 1)
    return finish(conf, inputs, "embedding", {"w0": param_attr})


@layer_kind("mixed")
class Mixed(LayerKind):
    """The sum of its inputs' projections, plus a bias."""

    def setup(self) -> Spec:
        self.expect_inputs(1, math.inf)
        size = self.conf.size
        for at, entry in enumerate(self.conf.inputs):
            slot, type = f"w{at}", entry.proj_conf.type
            if type == "table":
                self.weights[slot] = Weight((self.id_input(at), size), std=size**-0.5)
                self.lookups[slot] = at
            elif type == "fc":
                width = self.real_input(at, sparse=True).size
                self.weights[slot] = Weight((width, size), std=width**-0.5)
            else:
                raise self.error(f"has a projection of type {type!r}, which oarlock cannot run.")
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, size))
        return Spec((size,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array:
        first, *rest = (
            look_up(weights[f"w{at}"], x.data.reshape(-1))
            if f"w{at}" in self.lookups
            else times(x.data, weights[f"w{at}"])
            for at, x in enumerate(inputs)
        )
        y = sum(rest, first)
        return y + weights[BIAS] if BIAS in weights else y
