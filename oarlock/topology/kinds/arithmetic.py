"""Layers that keep the shape of their input, and work element by element."""

import jax

from oarlock.proto.shapes import Shape
from oarlock.topology.kind import layer_kind
from oarlock.topology.kinds.formulas import Formula, plain_layer
from oarlock.topology.node import Layer
from oarlock.topology.values import Spec

__all__ = ["scaling"]


def scaling(input: Layer, weight: Layer, name: str | None = None) -> Layer:
    """Each row of `input` times the one value in that row of `weight`."""
    return plain_layer("scaling", name, {"weight": weight, "input": input})


@layer_kind("scaling")
class Scaling(Formula):
    """w * x, for inputs (w, x)."""

    arity = 2

    def shape(self, *specs: Spec) -> Shape:
        self.expect_one_value(0)
        return specs[1].shape

    def compute(self, *rows: jax.Array, **weights: jax.Array) -> jax.Array:
        w, x = rows
        return w * x
