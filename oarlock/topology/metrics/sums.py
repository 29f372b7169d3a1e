"""The mean of a layer's own values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import SparseRows, poisoned
from oarlock.topology.kinds.costs.labels import (
    COUNTED,
    HITS,
    weight_complaint,
)
from oarlock.topology.metrics.base import (
    MeanMetric,
    weighted_total,
)


class Sum(MeanMetric):
    """The sum of each row's values, as a weighted mean over the rows.

    An `accuracy` layer's mean is over the positions that it counts, however they are batched.
    """

    columns = slice(None)

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(1, 2)
        if inputs[0].batch_axis:
            return "needs an input whose first axis is the batch."
        return weight_complaint(inputs[1:])

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        x = inputs[0]
        if self.conf.sklearn_rules and {HITS, COUNTED} <= x.extras.keys():
            parts = (weighted_total(x.extras[at][:, 0], x, inputs[1:]) for at in (HITS, COUNTED))
            return jnp.stack([each[0] for each in parts])
        if isinstance(x.data, SparseRows):
            first = self.columns.indices(x.data.width)[0]
            entries = jnp.where(x.data.columns >= first, x.data.values, 0)
            totals = jax.ops.segment_sum(entries, x.data.rows, x.data.count)
        else:
            rows = x.rows[:, self.columns]
            totals = rows.astype(jnp.promote_types(rows.dtype, jnp.float32)).sum(axis=1)
            if x.holds_ids:
                totals = poisoned(totals, (rows >= -1).all(axis=1))
        return weighted_total(totals, x, inputs[1:])


class LastColumnSum(Sum):
    """The last value of each row, as a weighted mean over the rows."""

    columns = slice(-1, None)
