"""What JAX can do with a function, it can do with that function's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from oarlock.backend.native import library
from oarlock.base.errors import ArgumentError
from tests.backend.native.references import assert_close
from tests.backend.patterns.comparing import arrays, needs_kernels, rewritten

pytestmark = needs_kernels

X, W = arrays((8, 8, 9, 9), (8, 8, 3, 3))


def cost(w, x=X):
    y = jax.nn.gelu(lax.conv(x, w / 8, (1, 1), "SAME"))
    y = jax.nn.standardize(y, (0, 2, 3))
    return jnp.sin(lax.reduce_window(y, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")).mean()


TRANSFORMATIONS = {
    "vmap": lambda f: lambda w: jax.vmap(f)(jnp.stack([w, -w])),
    "vmap of grad": lambda f: lambda w: jax.vmap(jax.grad(f), (None, 0))(w, jnp.stack([X, -X])),
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(f)(jnp.stack([w, -w])).sum()),
    "forward mode": lambda f: lambda w: jax.jvp(f, [w], [w * w]),
    "grad of grad": lambda f: jax.grad(lambda w: (jax.grad(f)(w) ** 2).sum()),
    "jvp of grad": lambda f: lambda w: jax.jvp(jax.grad(f), [w], [w * w]),
    "grad of jvp": lambda f: jax.grad(lambda w: jax.jvp(f, [w], [w * w])[1]),
    "transposed backward pass": lambda f: (
        lambda w: jax.linear_transpose(jax.vjp(f, w)[1], 1.0)((w,))
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "loop": lambda f: lambda w: lax.fori_loop(0, 2, lambda _, w: w - jax.grad(f)(w), w),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_gives_the_plain_result(name):
    found, expected = (jax.jit(TRANSFORMATIONS[name](f))(W) for f in (rewritten(cost), cost))
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected))


def test_a_linear_function_can_be_transposed():
    def convolve(x):
        return lax.conv(x, W, (1, 1), "SAME")

    found, expected = (jax.linear_transpose(f, X)(X) for f in (rewritten(convolve), convolve))
    assert_close(found, expected)


def test_a_gradient_is_taken_without_jit_too():
    assert_close([jax.grad(rewritten(cost))(W)], [jax.jit(jax.grad(cost))(W)])


def test_kernels_are_lowered_for_this_process_and_the_cpu_alone():
    function = jax.jit(jax.grad(rewritten(cost)))
    assert "@oarlock_" in function.lower(W).as_text()
    assert "@oarlock_" not in function.trace(W).lower(lowering_platforms=("cuda",)).as_text()
    assert "@oarlock_" not in jax.export.export(function)(W).mlir_module()


def test_the_environment_can_leave_everything_to_xla(monkeypatch):
    monkeypatch.setenv("OARLOCK_KERNELS", "xla")
    assert "oarlock" not in str(jax.make_jaxpr(rewritten(cost))(W))
    monkeypatch.setenv("OARLOCK_KERNELS", "sse")
    with pytest.raises(
        ArgumentError, match=f"OARLOCK_KERNELS is 'sse'.*{next(library.available())}"
    ):
        jax.make_jaxpr(rewritten(cost))(W)


def by_vjp(w, factor, function=lambda w: w):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda w: (function(w), None), lambda _, d: (d * factor,))
    return custom(w)


def by_jvps(w, factor, function):
    custom = jax.custom_jvp(function)
    custom.defjvps(lambda tangent, *_: tangent * factor)
    return custom(w)


CLOSURES = {
    "custom_vjp": by_vjp,
    "before the same rule with a constant": lambda w, factor: by_vjp(by_vjp(w, factor), 2.0),
    "for a function of JAX": lambda w, factor: by_vjp(w, factor, jnp.sign),
    "for JAX's relu": lambda w, factor: by_jvps(w, factor, jax.nn.relu),
    "custom_gradient": lambda w, factor: jax.custom_gradient(lambda w: (w, lambda d: d * factor))(
        w
    ),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_a_custom_gradient_may_close_over_a_value_of_the_model(name):
    def function(w, x):
        return jnp.sin(CLOSURES[name](w, x[:, :, :3, :3] > 0) + w).sum()

    found = jax.jit(jax.grad(rewritten(function)))(W, X)
    assert_close([found], [jax.jit(jax.grad(function))(W, X)])


def test_an_inlined_call_keeps_its_scope():
    function = rewritten(jax.named_scope("layer")(jnp.var))
    assert {str(it.source_info.name_stack) for it in jax.make_jaxpr(function)(W).eqns} == {"layer"}


def test_callbacks_keep_their_order():
    seen = []

    def function(w):
        for each in range(3):
            jax.debug.callback(lambda _, n=each: seen.append(n), cost(w + each), ordered=True)
        return w

    jax.jit(rewritten(function))(W)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [0, 1, 2])
