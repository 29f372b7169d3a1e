"""Finding equal ids, inside a compiled function."""

import jax
import jax.numpy as jnp

from oarlock.backend.device import is_cpu

_GOLDEN_RATIO = 0x9E3779B1
_EVEN_STRIDE = 0x632BE5AC


def first_places(ids: jax.Array) -> jax.Array:
    """For each id, the first position that holds the same one."""
    return by_hashing(ids) if is_cpu() else by_sorting(ids)


def by_sorting(ids: jax.Array) -> jax.Array:
    """`first_places` with no loop, which would make an accelerator wait for the host."""
    order = jnp.argsort(ids, stable=True)
    return order[jnp.searchsorted(ids[order], ids, method="sort")]


def by_hashing(ids: jax.Array) -> jax.Array:
    """`first_places` for the CPU, where XLA sorts slowly.

    The earliest id in each slot settles itself and its equals. The rest try again, with a new hash.
    """
    count = len(ids)
    bits = (2 * count).bit_length()

    def settle(carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        factor, places = carried
        slots = ((ids.astype(jnp.uint32) * factor) >> (32 - bits)).astype(jnp.int32)
        waiting = jnp.where(places < 0, jnp.arange(count, dtype=jnp.int32), count)
        earliest = jnp.full(1 << bits, count, jnp.int32).at[slots].min(waiting)[slots]
        settled = (places < 0) & (jnp.take(ids, earliest, mode="clip") == ids)
        return factor + jnp.uint32(_EVEN_STRIDE), jnp.where(settled, earliest, places)

    start = jnp.uint32(_GOLDEN_RATIO), jnp.full(count, -1, jnp.int32)
    places: jax.Array = jax.lax.while_loop(lambda each: (each[1] < 0).any(), settle, start)[1]
    return places
