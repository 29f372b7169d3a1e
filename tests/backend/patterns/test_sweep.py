"""A native sweep gives what its function gives on NumPy arrays, and takes nothing else on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.backend.native import library
from oarlock.backend.patterns.sweep import as_sweep
from tests.backend.native.references import Draw
from tests.backend.patterns.comparing import needs_kernels

pytestmark = needs_kernels


def every_operation(xp, rate, arrays):
    w, (m, s, same) = arrays
    m, s = 0.9 * m + xp.zeros_like(m), xp.maximum(xp.square(s), s**2 * rate)
    step = xp.minimum(-m / (xp.sqrt(s) + 0.5), abs(w))
    return w - xp.exp(rate) * step, (m, s, same)


@pytest.mark.parametrize("seed", range(4))
def test_values_equal_numpys_and_a_dry_run_finds_any_that_is_not_finite(seed):
    draw = Draw(seed)
    w, *others = draw.array(4, draw.number(2, 3000), draw.number(1, 150))
    expected = every_operation(np, np.float32(2), (w, others))

    def run(rate, arrays):
        sweep = as_sweep(lambda it: every_operation(jnp, rate, it), arrays)
        return *sweep.with_ranges(arrays), sweep.is_finite(arrays)

    for instruction_set in library.available():
        with library.using(instruction_set):
            jitted = jax.jit(lambda *given: run(*given))
            found, ranges, is_finite = jitted(2.0, (w, tuple(others)))
            np.testing.assert_allclose(*map(jax.tree.leaves, (found, expected)), 1e-6, 1e-5)
            assert is_finite
            assert ranges.tolist() == [[it.min(), it.max()] for it in jax.tree.leaves(found)]
            for place in (0, w.size // 2, -1):
                large = others[1].copy()
                large.flat[place] = 1e30
                assert not jitted(2.0, (w, (others[0], large, others[2])))[2]


def test_what_lies_past_the_last_value_does_not_count():
    ones = jnp.ones((3, 3))
    assert as_sweep(jax.lax.rsqrt, ones).is_finite(ones)
    assert (as_sweep(jax.lax.rsqrt, ones)(4 * ones) == 0.5).all()


@pytest.mark.parametrize(
    "function",
    [
        jnp.transpose,
        jnp.exp,
        lambda x: x - x.mean(),
        lambda x: x * jnp.arange(3.0)[None],
        lambda x: x * np.eye(3, dtype="f"),
        lambda x: x * jnp.eye(3),
        lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
        lambda x: jnp.broadcast_to(x[:1, :1], x.shape),
    ],
)
def test_anything_else_is_left_to_xla(function):
    assert as_sweep(function, jnp.ones((3, 3))) is None
