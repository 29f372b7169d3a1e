"""The maximum or the sum of each window, of images with the channels last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from oarlock.backend.kernels.convolution import Pair
from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel


@dataclass(frozen=True)
class Pooling(Kernel):
    """The gradient of a maximum goes to the first pixel that has it."""

    is_maximum: bool
    window: Pair
    stride: Pair
    padding: tuple[Pair, Pair]

    @property
    def keeps(self) -> tuple[int, ...]:
        return (0,)

    def plain(self, x: Any) -> Arrays:
        start, combine = (-np.inf, lax.max) if self.is_maximum else (0.0, lax.add)
        geometry = (1, *self.window, 1), (1, *self.stride, 1), ((0, 0), *self.padding, (0, 0))
        return [lax.reduce_window(x, start, combine, *geometry)]

    def forward(self, x: Any) -> Arrays:
        axes = zip(x.shape[1:3], self.window, self.stride, self.padding, strict=True)
        extent = [(n + sum(pads) - k) // s + 1 for n, k, s, pads in axes]
        return call("pooling", [(len(x), *extent, x.shape[3])], [x], self._settings())

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        images = [*operands, *kept] if self.is_maximum else [None, None]
        return call("pooling_gradient", [operands[0].shape], [*d, *images], self._settings())

    def _settings(self) -> list[int]:
        axes = zip(self.window, self.stride, self.padding, strict=True)
        return [self.is_maximum, *(each for k, s, pads in axes for each in (k, s, 1, pads[0]))]
