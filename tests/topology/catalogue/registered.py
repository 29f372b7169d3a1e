"""Kinds that a user registers."""

import jax.numpy as jnp
import numpy as np

from oarlock.topology import LayerKind, Spec, Weight, layer, layer_kind
from tests.topology.catalogue.case import Case, dense


@layer_kind("catalogue_gain")
class Gain(LayerKind):
    def setup(self):
        self.weights["gain"] = Weight((1, self.real_input(0).size), mean=1)
        return Spec(self.inputs[0].shape)

    def forward(self, weights, inputs, run):
        return inputs[0].data * weights["gain"] + self.options["shift"]


@layer_kind("catalogue_largest")
class Largest(LayerKind):
    def setup(self):
        return Spec((), classes=self.real_input(0).size)

    def forward(self, weights, inputs, run):
        return jnp.argmax(inputs[0].rows, axis=1)


CASES = [
    Case(
        "own-kind",
        lambda: layer.of_kind("catalogue_gain", dense("x", 4), act="tanh", name="out", shift=0.5),
        lambda v: np.tanh(v["x"] * v["gain"] + 0.5),
    ),
    Case(
        "own-kind-with-integer-output",
        lambda: layer.of_kind("catalogue_largest", dense("x", 4), name="out"),
        lambda v: np.array([list(row).index(max(row)) for row in v["x"]]),
    ),
]
