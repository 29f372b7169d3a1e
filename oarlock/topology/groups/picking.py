"""Making a batch from some samples of another, in any order and with repeats."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.packing import Level, Packed


def picked(batch: Packed, samples: jax.Array, capacities: Sequence[int]) -> Packed:
    """These samples of `batch`, whose levels get room for `capacities` rows. It may have none."""
    rows, valid, levels = samples, jnp.ones(len(samples), bool), []
    for old, capacity in zip(batch.levels, capacities, strict=True):
        lengths = jnp.where(valid, jnp.take(old.lengths, rows, mode="clip"), 0)
        new = Level(lengths, capacity, old.longest)
        rows = new.spread(jnp.take(old.starts, rows, mode="clip")) + new.positions
        valid = new.valid
        levels.append(new)
    return Packed(jnp.take(batch.data, rows, axis=0, mode="clip"), tuple(levels))


def capacities(batch: Packed, times: int = 1) -> list[int]:
    """The room that `batch` needs if each of its samples is there that many `times`."""
    return [level.capacity * times for level in batch.levels]
