"""GELU, whose backward pass needs nothing but its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel


@dataclass(frozen=True)
class Gelu(Kernel):
    """As `jax.nn.gelu`."""

    approximate: bool

    def plain(self, x: Any) -> Arrays:
        return [jax.nn.gelu(x, self.approximate)]

    def forward(self, x: Any) -> Arrays:
        return self._call(x, None)

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        return self._call(operands[0], d[0])

    def _call(self, x: Any, d_y: Any) -> Arrays:
        """The gradient is changed in place, in the shape in which a product gives it."""
        shape = x.size // x.shape[-1], x.shape[-1]
        given = [None if each is None else each.reshape(shape) for each in (d_y, x)]
        (y,) = call("gelu", [shape], given, [self.approximate], in_place=d_y is not None)
        return [y.reshape(x.shape)]
