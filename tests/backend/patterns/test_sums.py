"""The sums of a whole step, which kernels take over once it is differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.backend.native import library
from oarlock.backend.patterns import with_updates_in_place
from oarlock.backend.rewrite import equations
from tests.backend.native.references import assert_close
from tests.backend.patterns.comparing import arrays, needs_kernels, rewritten, with_gradients

pytestmark = needs_kernels


def test_the_gradient_of_what_is_broadcast_is_summed_natively():
    x, shift = arrays((3, 2, 120, 100), (120, 100))

    def step(x, shift):
        gradient = jax.grad(lambda it: jnp.sin(x + it[None, None]).sum())(shift)
        return gradient, x.sum(1)

    function = jax.jit(lambda *given: with_updates_in_place(lambda: step(*given), given))
    assert function.lower(x, shift).as_text().count("@oarlock_column_sums") == 1
    gradient, other = function(x, shift)
    np.testing.assert_allclose(gradient, np.cos(x + shift).sum((0, 1)), atol=2e-6)
    np.testing.assert_allclose(other, x.sum(1), atol=1e-6)


def convolved(x, w, stride=1, padding="SAME"):
    layouts, groups = ("NHWC", "HWIO", "NHWC"), x.shape[3] // w.shape[2]
    return jax.lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, layouts, groups)


def normalized(x, scale):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-3) * scale


def beside(function):
    """The input's gradient is then the sum of the function's and an earlier one."""
    return lambda x, w: (function(x, w), jnp.sin(x))


IMAGES, TOKENS = (9, 19, 21, 20), (5, 103, 130)
# Each has the shapes of its arguments, and how many of its sums a kernel makes.
BLOCKS = {
    "winograd": (beside(convolved), IMAGES, (3, 3, 20, 24), 1),
    "narrow winograd": (beside(convolved), (12, 33, 30, 20), (3, 3, 20, 24), 1),
    "wide winograd": (beside(convolved), IMAGES, (5, 5, 20, 24), 1),
    "padded": (beside(lambda x, w: convolved(x, w, 2)), IMAGES, (3, 3, 20, 24), 1),
    "not padded": (beside(lambda x, w: convolved(x, w, 2, "VALID")), IMAGES, (1, 1, 20, 24), 1),
    "depthwise": (beside(convolved), IMAGES, (3, 3, 1, 20), 1),
    "layer norm": (beside(normalized), TOKENS, (130,), 1),
    "shortcut": (lambda x, w: x + (x @ w + w[0][None, None]), TOKENS, (130, 130), 2),
    "deep": (beside(lambda x, w: x @ w), TOKENS, (130, 1100), 1),
    "rows of zeros": (beside(lambda x, w: (x @ w)[:, :60]), TOKENS, (130, 130), 1),
    "read twice": (lambda x, w: (jnp.ones(TOKENS) + (y := x @ w), y), TOKENS, (130, 130), 0),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_kernel_adds_what_its_result_is_added_to(name):
    function, *shapes, count = BLOCKS[name]
    given = arrays(*shapes)
    expected = jax.jit(with_gradients(function))(*given)
    for each in library.available():

        def step(*given):
            return with_updates_in_place(lambda: with_gradients(rewritten(function))(*given), given)

        with library.using(each):
            traced = jax.jit(step).trace(*given)
            assert_close(traced.lower().compile()(*given), expected, 2e-5)
    forms = [type(it.params.get("form")).__name__ for it in equations(traced.jaxpr)]
    assert forms.count("_WithAddend") == count
