"""Each kernel against the plain operation in float64, for every instruction set that runs here."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.backend.kernels.product import Product
from oarlock.backend.native import library
from tests.backend.native import references

pytestmark = pytest.mark.skipif(not any(library.available()), reason="no kernels are built")

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", "4")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", references.FAMILIES)
def test_values_and_gradients_equal_the_plain_ones(family, seed):
    references.check(family, seed)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("seed", range(max(6, len(SEEDS))))
def test_a_gradient_with_rows_of_zeros_gives_the_whole_product(seed, rounded):
    draw = references.Draw(seed)
    rows, depth, columns = draw.number(16, 1500), draw.number(16, 90), draw.number(16, 1200)
    kernel = Product(False, bool(seed % 2), rounded)
    a, b, d_y = (
        np.float32(draw.array(*shape).astype(jnp.bfloat16))
        for shape in [(rows, depth), (depth, columns), (rows, columns)]
    )
    d_y[draw.random.random(rows) < [0.3, 0.9, 1][seed % 3]] = 0
    # Such a row looks empty at first.
    d_y[rows // 2, -1] = seed < 5
    expected = [np.float64(a) @ b, np.float64(d_y) @ b.T, np.float64(a.T) @ d_y]
    if kernel.b_transposed:
        b, expected[2] = b.T, expected[2].T
    for each in library.available():
        references.assert_close(references.natively(kernel, [a, b, None], d_y, each), expected)


def test_zero_times_infinity_stays_nan_in_a_gradient():
    a, b, d_y = np.ones((40, 20), "f"), np.ones((20, 30), "f"), np.zeros((40, 30), "f")
    a[7, 19] = b[3, 29] = np.inf
    for each in library.available():
        _, d_a, d_b = references.natively(Product(), [a, b, None], d_y, each)
        np.testing.assert_array_equal(np.isnan(d_a), np.arange(20)[None].repeat(40, 0) == 3)
        np.testing.assert_array_equal(np.isnan(d_b), np.arange(20)[:, None].repeat(30, 1) == 19)


@pytest.mark.parametrize("family", [references.winograd, references.wide_winograd])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_of_zeros_gives_exactly_the_bias(family, seed):
    kernel, (x, w, bias) = family(draw := references.Draw(seed))
    x *= draw.random.random((*x.shape[:3], 1)) < 0.05
    x[..., :-1] *= draw.random.random((*x.shape[:3], 1)) < 0.5
    (expected,) = kernel.plain(x, w, bias)
    is_blank = np.asarray(kernel.plain(abs(x), abs(w))[0] == 0)
    assert 0.05 < is_blank.mean() < 1
    for each in library.available():
        with library.using(each):
            (found,) = kernel(x, w, bias)
        np.testing.assert_array_equal(found[is_blank], expected[is_blank])
        references.assert_close([found], [expected])
