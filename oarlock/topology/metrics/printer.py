"""Paddle's text printer, which a generating config carries."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.metrics.base import (
    MetricKind,
)


class TextPrinter(MetricKind):
    """It takes any inputs, and does nothing in the step. `compat.paddle` writes its file."""

    rowwise = False
    width = 0

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        return None

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        return jnp.zeros(0, jnp.float32)

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        return {}
