"""A matrix's gradient, by XLA's quicker kernel on the CPU."""

import jax
import jax.numpy as jnp

from oarlock.backend.cpu.stages import apart


def summed_outer(first: jax.Array, second: jax.Array) -> jax.Array:
    """`first.T @ second`. XLA would fold the transposition into a slower kernel."""
    return apart(jnp.transpose)(first) @ second
