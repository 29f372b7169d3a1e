"""The area under the ROC curve."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import poisoned
from oarlock.topology.kinds.costs.labels import (
    weight_complaint,
)
from oarlock.topology.metrics.base import (
    MetricKind,
    ratio,
    row_weights,
)


class AreaUnderCurve(MetricKind):
    """The chance that a positive row's last value is above a negative row's. A tie counts half.

    Every score is kept, so the area is exact. It is 0 if either class is missing.
    """

    width = None

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(2, 3)
        self.real_input(0)
        label = inputs[1]
        if label.declared and (label.size != 1 or label.sparse):
            return (
                f"needs one label a row, but has {label.size}. Declare it as integer_value(2). The "
                "prediction comes first, and then the label."
            )
        return weight_complaint(inputs[2:])

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        """For each row its score, its weight as a negative, and its weight as a positive."""
        prediction, label = inputs[:2]
        labels, weights = label.rows[:, 0], row_weights(prediction, inputs[2:])
        known = labels >= 0 if label.holds_ids else (labels == 0) | (labels == 1)
        scores = jnp.where(prediction.valid, poisoned(prediction.rows[:, -1], known), 0)
        return jnp.stack([scores, weights * (labels == 0), weights * (labels != 0)], axis=1)

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        scores, weights = statistics[:, 0], statistics[:, 1:]
        if np.isnan(scores).any() or not (np.isfinite(weights) & (weights >= 0)).all():
            return {name: np.nan}
        ranks = np.unique(scores, return_inverse=True)[1]
        negatives, positives = (np.bincount(ranks, each) for each in weights.T)
        beaten = np.cumsum(negatives) - negatives / 2
        pairs = float(positives.sum() * negatives.sum())
        return {name: ratio(float(positives @ beaten), pairs)}
