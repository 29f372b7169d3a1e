"""Pooling whose backward pass reads, for each pixel, the few windows that hold it."""

import math
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.backend.cpu.stages import stage, stage_on_rows
from oarlock.backend.cpu.windows import (
    NONE,
    Table,
    Windows,
    by_row,
    image_table,
    inverse,
    take,
)

# Each place of a window is one bit of an int32, and one term to compile.
_MOST_PLACES = 25
_LARGEST_TABLE = 1 << 17


@dataclass(frozen=True)
class Pooling:
    """The windows of one layer. With `first_tie_only`, a maximum's gradient goes to one pixel."""

    channels: int
    rows: Windows
    columns: Windows
    first_tie_only: bool

    @property
    def is_small(self) -> bool:
        """Whether these kernels suit it."""
        places = self.rows.window * self.columns.window
        entries = places * self.rows.count * self.columns.count
        return places <= _MOST_PLACES and entries <= _LARGEST_TABLE

    @property
    def image(self) -> tuple[int, int, int]:
        return self.channels, self.rows.length, self.columns.length

    def taps(self, x: jax.Array, fill: float) -> list[jax.Array]:
        """For each place in a window, in row-major order, its values in all windows."""
        lines = self.rows.taps(x, 1, fill)
        return [tap for line in lines for tap in self.columns.taps(line, 2, fill)]

    def holders(self) -> list[tuple[Table, Table]]:
        """For a pixel's first window, second window and so on: that window, and the place in it."""
        table = image_table(self.rows.pixels(), self.columns.pixels(), self.columns.length)
        uses = inverse(table, math.prod(self.image[1:]))
        places, windows = np.divmod(uses, self.rows.count * self.columns.count)
        return list(zip(np.where(uses == NONE, NONE, windows), places.clip(0), strict=True))


@stage
def _largest(pooling: Pooling, x: jax.Array) -> jax.Array:
    return reduce(jnp.maximum, pooling.taps(x, -jnp.inf))


@stage
def _winners(pooling: Pooling, x: jax.Array, y: jax.Array) -> jax.Array:
    """For each window, a bit for each place that gets its gradient. A NaN has none."""
    bits = jnp.zeros(y.shape, jnp.int32)
    for place, tap in reversed(list(enumerate(pooling.taps(x, -jnp.inf)))):
        bit = jnp.int32(1 << place)
        bits = jnp.where(tap == y, bit if pooling.first_tie_only else bits | bit, bits)
    return bits


@stage_on_rows
def _shares(pooling: Pooling, winners: jax.Array | None, d_y: jax.Array) -> jax.Array:
    terms, channels = [], pooling.channels
    for windows, places in pooling.holders():
        term = take(d_y, windows, channels)
        if winners is not None:
            won = take(winners, windows.clip(0), channels) & by_row(1 << places, channels)
            term = jnp.where(won != 0, term, 0)
        terms.append(term)
    return reduce(jnp.add, terms)


def _backward(pooling: Pooling, winners: jax.Array | None, d_y: jax.Array) -> tuple[jax.Array]:
    return (_shares(pooling, pooling.image, winners, d_y),)


def _largest_and_winners(pooling: Pooling, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = _largest(pooling, x)
    return y, _winners(pooling, x, y)


@stage
def _total(pooling: Pooling, x: jax.Array) -> jax.Array:
    return reduce(jnp.add, pooling.taps(x, 0))


maximum = jax.custom_vjp(_largest, nondiff_argnums=(0,))
maximum.defvjp(_largest_and_winners, _backward)

total = jax.custom_vjp(_total, nondiff_argnums=(0,))
total.defvjp(lambda pooling, x: (_total(pooling, x), None), _backward)
