"""The metric that a function of the user's gives with `topology.weighted`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.metrics.base import MetricKind


class WeightedMean(MetricKind):
    """Each row holds a weighted sum and the sum of its weights. With no weight at all it is NaN."""

    width = 2

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(1)
        return None if inputs[0].shape == (2,) else "needs a sum and a weight in each row."

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        return jnp.where(inputs[0].valid[:, None], inputs[0].data, 0).sum(axis=0)

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        total, weight = statistics.tolist()
        return {name: total / weight if weight else math.nan}
