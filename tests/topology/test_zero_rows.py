"""A row of zeros in the layers that divide by a norm or a sum."""

import jax
import numpy as np
import pytest

from oarlock import topology
from oarlock.topology import layer, parse_network
from tests.topology.catalogue.case import dense

A = np.float32([[0, 0], [3, 4], [1, 2], [0, 0]])
B = np.float32([[1, 2], [4, 3], [0, 0], [0, 0]])
LAYERS = {
    "cos": lambda a, b: layer.cos_sim(a, b, name="out"),
    "cos_vm": lambda a, b: layer.cos_sim(a, layer.concat([b, a]), size=2, name="out"),
    "l2": lambda a, b: layer.row_l2_norm(a, "out"),
    "sum": lambda a, b: layer.sum_to_one_norm(a, "out"),
}


def value_and_gradient(name, a):
    """The gradient is that of the first column's sum, for `a`."""
    model = topology.compile(parse_network(LAYERS[name](dense("a", 2), dense("b", 2))))

    def first(a):
        y = model.forward({}, {"a": a, "b": B})["out"]
        return y[:, 0].sum(), y

    gradient, y = jax.jit(jax.grad(first, has_aux=True))(a)
    return np.asarray(y), np.asarray(gradient)


@pytest.mark.parametrize("name", LAYERS)
def test_a_zero_row_gives_zero_and_gets_no_gradient_while_a_nan_shows(name):
    y, gradient = value_and_gradient(name, A)
    assert np.isfinite(gradient).all() and gradient[1].all()
    assert not y[[0, 3]].any() and not gradient[[0, 3]].any()
    y, _ = value_and_gradient(name, A + np.float32([0, np.nan]))
    assert np.isnan(y).all()


def test_zero_to_the_power_of_zero_has_no_gradient():
    model = topology.compile(parse_network(layer.power(dense("x", 1), dense("w", 1), "out")))
    run = jax.value_and_grad(lambda batch: model.forward({}, batch)["out"].sum())
    y, gradients = jax.jit(run)(dict.fromkeys("xw", np.zeros((1, 1), "f")))
    assert (y, gradients["x"].item(), gradients["w"].item()) == (1, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_the_values_and_the_other_rows_gradients_are_torchs(name):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A, requires_grad=True), torch.tensor(B)
    expected = {
        "cos": lambda: torch.cosine_similarity(a, b)[:, None],
        "cos_vm": lambda: torch.cosine_similarity(a[:, None], torch.stack([b, a], 1), dim=2),
        "l2": lambda: torch.nn.functional.normalize(a),
        "sum": lambda: torch.nn.functional.normalize(a, p=1),
    }[name]()
    expected[:, 0].sum().backward()
    y, gradient = value_and_gradient(name, A)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(gradient[1:3], a.grad[1:3], atol=1e-6)
