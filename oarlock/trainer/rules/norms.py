"""Norms of gradients, whose squares overflow long before they do."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def norm(array: jax.Array) -> jax.Array:
    """The L2 norm of all elements, however large or small they are."""
    largest = jnp.abs(array).max(initial=0)
    # A power of two divides without rounding. Clipping keeps it and its inverse normal numbers.
    unit = jnp.ldexp(jnp.ones_like(largest), jnp.clip(jnp.frexp(largest)[1], -120, 120))
    return unit * jnp.sqrt(_square(array / unit).sum())


def clipping_factor(gradients: Sequence[jax.Array], limit: float) -> jax.Array:
    """What to multiply all gradients by, so that their joint norm is at most `limit`."""

    def joint(scale: float) -> jax.Array:
        return jnp.sqrt(sum(_square(scale * each).sum() for each in gradients))

    # An infinite norm would silently zero the gradients.
    plain = joint(1.0)
    small = 2.0**-80 if plain.dtype == jnp.float32 else 2.0**-600
    factor: jax.Array = jax.lax.cond(
        jnp.isinf(plain),
        lambda: limit / joint(small) * small,
        lambda: limit / jnp.maximum(plain, limit),
    )
    return factor


def _square(array: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(array) if jnp.iscomplexobj(array) else array)
