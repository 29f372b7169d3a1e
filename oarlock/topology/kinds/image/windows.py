"""Sliding windows along one axis."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Windows:
    """`count` windows along an axis of `length` pixels. The first starts at -`padding`."""

    length: int
    window: int
    stride: int
    padding: int
    count: int

    @property
    def margins(self) -> tuple[int, int]:
        """How far the windows reach before the first pixel, and beyond the last."""
        end = (self.count - 1) * self.stride + self.window
        return self.padding, max(0, end - self.length - self.padding)

    def taps(self, x: jax.Array, axis: int, fill: float) -> list[jax.Array]:
        """For each place in a window, its values in all windows, with `fill` in the margins."""
        widths = [self.margins if at == axis else (0, 0) for at in range(x.ndim)]
        padded = jnp.pad(x, widths, constant_values=fill) if any(self.margins) else x
        reach = (self.count - 1) * self.stride + 1
        return [
            jax.lax.slice_in_dim(padded, offset, offset + reach, self.stride, axis)
            for offset in range(self.window)
        ]
