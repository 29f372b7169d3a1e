"""Making a batch from some samples of another, in any order and with repeats."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import jax
import jax.numpy as jnp

from oarlock.topology.inputs.ragged import Level, Packed


def picked(batch: Packed, samples: jax.Array, capacities: Sequence[int] = ()) -> Packed:
    """These samples of `batch`, which may have no levels.

    Each level gets room for its number of `capacities`, or by default for any choice of samples.
    """
    longest = [level.longest for level in batch.levels]
    capacities = capacities or list(accumulate(longest, mul, initial=len(samples)))[1:]
    rows, valid, levels = samples, jnp.ones(len(samples), bool), []
    for old, capacity in zip(batch.levels, capacities, strict=True):
        lengths = jnp.where(valid, jnp.take(old.lengths, rows, mode="clip"), 0)
        new = Level(lengths, capacity, old.longest)
        rows = new.spread(jnp.take(old.starts, rows, mode="clip")) + new.positions
        valid = new.valid
        levels.append(new)
    return Packed(jnp.take(batch.data, rows, axis=0, mode="clip"), tuple(levels))
