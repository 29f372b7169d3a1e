"""Sliding windows, as the index tables that im2col and pooling gather rows by."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int32]
"""Numbers of rows within one channel, where NONE stands for a row of zeros."""

NONE = -1
_ROWS = jax.lax.GatherDimensionNumbers((1,), (0,), (0,))


@dataclass(frozen=True)
class Windows:
    """`count` windows along an axis of `length` pixels. The first starts at -`padding`."""

    length: int
    window: int
    stride: int
    padding: int
    count: int
    dilation: int = 1

    def pixels(self) -> Table:
        """[window, count]: the pixel at each place of each window."""
        starts = np.arange(self.count) * self.stride - self.padding
        at = np.arange(self.window)[:, None] * self.dilation + starts
        return np.where((at >= 0) & (at < self.length), at, NONE).astype(np.int32)

    def taps(self, x: jax.Array, axis: int, fill: float) -> list[jax.Array]:
        """For each place in a window, the values at that place in all windows."""
        return self.cut(self.padded(x, axis, fill), axis)

    def padded(self, x: jax.Array, axis: int, fill: float) -> jax.Array:
        """`x`, with `fill` wherever a window reaches beyond it."""
        end = (self.count - 1) * self.stride + (self.window - 1) * self.dilation + 1
        widths = [(0, 0)] * x.ndim
        widths[axis] = (self.padding, max(0, end - self.length - self.padding))
        return jnp.pad(x, widths, constant_values=fill) if any(widths[axis]) else x

    def cut(self, padded: jax.Array, axis: int) -> list[jax.Array]:
        """The `taps` of an array that is padded already."""
        reach = (self.count - 1) * self.stride + 1
        return [
            jax.lax.slice_in_dim(padded, offset, offset + reach, self.stride, axis)
            for offset in range(0, self.window * self.dilation, self.dilation)
        ]


def image_table(ys: Table, xs: Table, width: int) -> Table:
    """[len(ys), len(xs), ys.shape[1], xs.shape[1]]: those pixels' rows in an image."""
    y, x = ys[:, None, :, None], xs[None, :, None, :]
    return np.where((y == NONE) | (x == NONE), NONE, y * width + x)


def inverse(table: Table, rows: int) -> Table:
    """[the most uses of a row, rows]: the places of each row in the flattened `table`."""
    flat = table.ravel()
    places = np.argsort(flat, kind="stable")[np.count_nonzero(flat == NONE) :]
    row = flat[places]
    use = np.arange(len(row)) - np.searchsorted(row, row)
    found = np.full((use.max(initial=0) + 1, rows), NONE, np.int32)
    found[use, row] = places
    return found


def take(x: jax.Array, table: Table, channels: int) -> jax.Array:
    """From each channel of [channels * rows, samples], the rows that `table` names."""
    # A constant for all channels would take much memory to compile.
    starts = jnp.arange(channels, dtype=jnp.int32)[:, None] * (len(x) // channels)
    at = (starts + table.reshape(1, -1).clip(0)).reshape(-1, 1)
    rows = jax.lax.gather(x, at, _ROWS, (1, x.shape[1]), mode="promise_in_bounds")
    return rows if table.min() != NONE else jnp.where(by_row(table != NONE, channels), rows, 0)


def by_row(values: NDArray[Any], channels: int) -> jax.Array:
    """[channels * rows, 1], from the `values` of one channel's rows."""
    return jnp.broadcast_to(values.ravel(), (channels, values.size)).reshape(-1, 1)
