"""Products with half-precision weights, which the CPU computes in float32.

XLA would widen all weights at the start of a step and keep them for the backward pass, which takes
twice their memory again. Here each is widened when its turn comes, once for each pass.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


def _product(x: Array, weight: Array, axis: int) -> Array:
    # XLA removes barriers, so the weight is made to depend on x: a NaN there sets its last bit.
    bit = jnp.isnan(x.ravel()[:1]).any().astype(jnp.uint32)
    bits = lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32) | bit
    wide = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.tensordot(x.astype(jnp.float32), wide, (x.ndim - 1, axis))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def half_product(x: Array, weight: Array, axis: int) -> Array:
    """In float32, the sums over the last axis of `x` and that `axis` of the matrix `weight`."""
    return _product(x, weight, axis)


def _backward(axis: int, saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, weight = saved
    rows = tuple(range(x.ndim - 1))
    d_weight = jnp.tensordot(x.astype(jnp.float32), d_y, (rows, rows))
    d_x = _product(d_y, weight, 1 - axis)
    return d_x.astype(x.dtype), (d_weight.T if axis else d_weight).astype(weight.dtype)


half_product.defvjp(lambda x, weight, axis: (_product(x, weight, axis), (x, weight)), _backward)
