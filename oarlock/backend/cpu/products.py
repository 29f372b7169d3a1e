"""Matrix products whose gradients take XLA's quicker kernel on the CPU."""

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import apart


def summed_outer(first: jax.Array, second: jax.Array) -> jax.Array:
    """`first.T @ second`. XLA would fold the transposition into a slower kernel."""
    return apart(jnp.transpose)(first) @ second


@jax.custom_vjp
def product_of(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`."""
    return x @ w


product_of.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, d_y: (d_y @ saved[1].T, summed_outer(saved[0], d_y)),
)
