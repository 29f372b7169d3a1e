"""Holding a rewritten function to the function itself."""

import jax
import numpy as np
import pytest

from oarlock.backend.native import library
from oarlock.backend.patterns import with_kernels
from oarlock.backend.rewrite import equations
from tests.backend.native.references import assert_close

needs_kernels = pytest.mark.skipif(library.in_use() == library.PLAIN, reason="no kernels are built")


def arrays(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def rewritten(function):
    return lambda *given: with_kernels(lambda: function(*given), given)


def with_gradients(function):
    def both(*given):
        results, backward = jax.vjp(function, *given)
        d = jax.tree.map(lambda y: arrays(y.shape, seed=1)[0].astype(y.dtype), results)
        return jax.tree.leaves([results, backward(d)])

    return both


def compare(function, *given, tolerance=2e-5):
    """Values and gradients must be the plain ones. It gives the kernels of the forward pass."""
    expected = jax.jit(with_gradients(function))(*given)
    found = jax.jit(with_gradients(rewritten(function)))(*given)
    assert [(it.shape, it.dtype) for it in found] == [(it.shape, it.dtype) for it in expected]
    assert_close(*([np.float32(it) for it in each] for each in (found, expected)), tolerance)
    return [
        each.params["form"].kernel
        for each in equations(jax.make_jaxpr(rewritten(function))(*given))
        if each.primitive.name == "oarlock_kernel"
    ]


def names(kernels):
    return [type(each).__name__ for each in kernels]
