"""precision="bfloat16" rounds the products of built layers, and nothing else."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import parameters
from oarlock.topology import LayerKind, Spec, Weight, data_type, layer, layer_kind, parse_network
from oarlock.topology.compiler.compiled import run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.base import KINDS
from tests.topology.catalogue.case import dense, image

# Its 8 bits round the first to 1, and the second to 2000.
ALMOST_ONE, BIAS = 1 + 2**-10, 2003.25


def in_bfloat16(out, samples, **weights):
    """The output, and the gradients of its sum. All inputs are ALMOST_ONE."""
    graph = Graph(parse_network(out))
    params = {name: np.ones_like(each) for name, each in parameters.create(graph.config).items()}
    params |= {name: params[name] * value for name, value in weights.items()}
    shapes = {name: (samples, *each.output.shape) for name, each in graph.inputs.items()}
    batch = {name: np.full(shape, ALMOST_ONE, "f") for name, shape in shapes.items()}

    def total(params):
        options = {"training": True, "key": None, "dtype": jnp.bfloat16}
        y = run_layers(graph, graph.vertices, params, batch, **options).values["out"].data
        return y.sum(), y

    gradients, y = jax.jit(jax.grad(total, has_aux=True))(params)
    assert y.dtype == np.float32
    return np.asarray(y), gradients


def cube():
    return layer.data("x", data_type.array((2, 3, 3)))


@pytest.mark.parametrize(
    ("build", "samples", "terms"),
    [
        (lambda: layer.fc(dense("x", 2), 1, name="out"), 257, 2),
        (lambda: layer.inner_product(cube(), 1, name="out", axis=3), 257, 3),
        (lambda: layer.conv_nd(cube(), 1, 1, name="out"), 257, 2),
        (lambda: layer.img_conv(image("x", 2, 3, 3), 2, 1, name="out"), 257, 8),
        (lambda: layer.img_conv(image("x", 2, 3, 3), 2, 1, name="out"), 3, 8),
        (lambda: layer.img_conv(image("x", 2, 3, 3), 1, 1, name="out", trans=True), 257, 2),
    ],
    ids=["fc", "inner_product", "conv_nd", "conv", "conv-of-few", "transposed"],
)
def test_the_operands_are_rounded_and_the_bias_is_not(build, samples, terms):
    y, gradients = in_bfloat16(build(), samples, **{"_out.w0": ALMOST_ONE, "_out.wbias": BIAS})
    assert set(y.ravel().tolist()) == {terms + BIAS}
    assert gradients["_out.wbias"].item() == y.size


def test_the_products_of_several_inputs_are_added_in_float32():
    out = layer.fc([dense("a", 1), dense("b", 1)], 1, name="out", bias_attr=False)
    assert in_bfloat16(out, 1, **{"_out.w0": 1024})[0].item() == 1025


@pytest.mark.parametrize(("low", "expected"), [(True, 2000), (False, 1 + BIAS)])
@mock.patch.dict(KINDS)
def test_an_own_kind_rounds_all_or_its_products(low, expected):
    @layer_kind("own_affine")
    class Affine(LayerKind):
        low_precision = low

        def setup(self):
            self.weights |= {"w": Weight((1, 1)), "b": Weight((1, 1))}
            return Spec((1,))

        def forward(self, weights, inputs, run):
            assert weights["b"].dtype == (jnp.bfloat16 if low else jnp.float32)
            return run.product(jnp.matmul, inputs[0].rows, weights["w"]) + weights["b"]

    out = layer.of_kind("own_affine", dense("x", 1), name="out")
    # XLA may skip the last rounding of a bfloat16 sum.
    assert in_bfloat16(out, 1, **{"_out.b": BIAS})[0].item() == pytest.approx(expected, abs=low)
