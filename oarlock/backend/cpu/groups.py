"""Grouped convolutions, for which XLA's CPU kernel is 10 to 100 times slower than its plain one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

# Side by side the groups run quickest, but each is compiled.
_MOST_UNROLLED = 16


def group_by_group(
    convolve: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, w: jax.Array, groups: int
) -> jax.Array:
    """A plain convolution for each group of `x`, [samples, channels, ...], and of the filters."""
    if groups <= _MOST_UNROLLED:
        pairs = zip(jnp.split(x, groups, 1), jnp.split(w, groups), strict=True)
        return jnp.concatenate([convolve(*each) for each in pairs], 1)
    images = x.reshape(x.shape[0], groups, w.shape[1], *x.shape[2:]).swapaxes(0, 1)
    filters = w.reshape(groups, -1, *w.shape[1:])
    y: jax.Array = jax.lax.map(lambda pair: convolve(*pair), (images, filters))
    return y.swapaxes(0, 1).reshape(x.shape[0], w.shape[0], *y.shape[3:])
