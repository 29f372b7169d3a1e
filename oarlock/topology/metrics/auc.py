"""The area under the ROC curve."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.saturation import tie_breaks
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

    Every score is kept, so the area is exact. If a class is missing it is NaN, or by Paddle's
    rules 0.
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
        """For each row its score, its weight as a negative, and its weight as a positive.

        If the scores may have saturated, each is followed by a row with its tie-break and two
        negative numbers. So the rows of a stored pass, which may lack those, stay readable.
        """
        prediction, label = inputs[:2]
        labels, weights = label.rows[:, 0], row_weights(prediction, inputs[2:])
        known = labels >= 0 if label.holds_ids else (labels == 0) | (labels == 1)
        scores = poisoned(prediction.rows[:, -1], known & (weights >= 0))
        weights = jnp.abs(weights)
        columns = [jnp.where(prediction.valid, scores, 0)]
        columns += [weights * (labels == 0), weights * (labels != 0)]
        if self.conf.sklearn_rules and (finer := tie_breaks(prediction)) is not None:
            marks = jnp.full_like(weights, -1)
            columns += [jnp.where(prediction.valid, finer[:, -1], 0), marks, marks]
        return jnp.stack(columns, axis=1).reshape(-1, 3)

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        is_tie_break = (statistics[:, 1:] < 0).all(axis=1)
        finer = np.where(np.roll(is_tie_break, -1), np.roll(statistics[:, 0], -1), np.nan)
        scores, weights = statistics[~is_tie_break, 0], statistics[~is_tie_break, 1:]
        if np.isnan(scores).any() or not (np.isfinite(weights) & (weights >= 0)).all():
            return {name: np.nan}
        ranks = _ranks(scores, finer[~is_tie_break])
        negatives, positives = (np.bincount(ranks, each) for each in weights.T)
        beaten = np.cumsum(negatives) - negatives / 2
        pairs = float(positives.sum() * negatives.sum())
        if self.conf.sklearn_rules and not pairs:
            return {name: np.nan}
        return {name: ratio(float(positives @ beaten), pairs)}


def _ranks(scores: NDArray[np.float64], finer: NDArray[np.float64]) -> NDArray[np.intp]:
    """Equal scores are ordered by `finer`, unless that is NaN for one of them."""
    ranks = np.unique(scores, return_inverse=True)[1]
    stays_tied = (np.bincount(ranks, np.isnan(finer)) > 0)[ranks]
    if stays_tied.all():
        return ranks
    within = np.unique(np.where(stays_tied, 0, finer), return_inverse=True)[1]
    return np.unique(ranks * len(ranks) + within, return_inverse=True)[1]
