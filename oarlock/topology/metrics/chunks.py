"""Precision, recall and F1 of tagged spans, as in the CoNLL shared tasks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import choices
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import whole_samples
from oarlock.topology.kinds.costs.labels import (
    guess_complaint,
    label_ids,
    predicted_ids,
)
from oarlock.topology.metrics.base import (
    MetricKind,
    f1_score,
    ratio,
)

# The tags of each chunk type, in the order of their ids.
SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}


class Chunks(MetricKind):
    """A chunk is right if its first step, its last step and its type all match the label's.

    With n tags, an id is `type * n + tag`, and `num_chunk_types * n` is outside every chunk.
    """

    width = 4

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(2)
        self.sequence_input(0)
        conf, scheme, types = self.conf, self.conf.chunk_scheme, self.conf.num_chunk_types
        if scheme not in SCHEMES:
            return f"has the unknown chunk_scheme {scheme!r}. {choices(scheme, SCHEMES)}"
        if types < 1:
            return f"has num_chunk_types {types}, which must be at least 1."
        if stray := [each for each in conf.excluded_chunk_types if not 0 <= each < types]:
            return f"excludes chunk type {stray[0]}, but its types are 0 to {types - 1}."
        outside, classes = types * len(SCHEMES[scheme]), inputs[1].classes
        if classes not in (None, outside, outside + 1):
            return (
                f"has {types} chunk type(s) in the scheme {scheme}, which with the id for outside "
                f"makes {outside + 1} tags, but its label is integer_value({classes}). Check "
                "num_chunk_types, which does not count outside."
            )
        return guess_complaint(*inputs)

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        """The numbers of right, predicted and labelled chunks, and of ids out of range."""
        prediction, label = inputs
        level = whole_samples(prediction.levels)
        predicted = predicted_ids(prediction, self.subject, exact=self.conf.sklearn_rules)
        ids = jnp.stack([predicted, label_ids(label, self.subject)])
        tags, outside = SCHEMES[self.conf.chunk_scheme], self.conf.num_chunk_types
        types = jnp.where(level.valid[None], ids // len(tags), outside)

        def has_tag(letters: str) -> jax.Array:
            return jnp.array([tag in letters for tag in tags])[ids % len(tags)]

        # Rolling wraps around, which is harmless: the first row begins a sequence anyway.
        begins = (level.positions == 0)[None] | (types != jnp.roll(types, 1, axis=1))
        begins |= has_tag("BS") | jnp.roll(has_tag("ES"), 1, axis=1)
        counted = types != outside
        for excluded in self.conf.excluded_chunk_types:
            counted &= types != excluded
        ends = counted & jnp.roll(begins, -1, axis=1)
        starts = jax.lax.cummax(jnp.where(begins, jnp.arange(level.capacity)[None], 0), axis=1)
        right = ends[0] & ends[1] & (starts[0] == starts[1]) & (types[0] == types[1])
        unknown = level.valid & ((ids < 0) | (ids > outside * len(tags))).any(axis=0)
        return jnp.stack([right, ends[0], ends[1], unknown]).sum(axis=1, dtype=jnp.float32)

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        right, predicted, labelled, unknown = statistics.tolist()
        precision, recall = ratio(right, predicted), ratio(right, labelled)
        if unknown:
            precision = recall = np.nan
        return {
            f"{name}.precision": precision,
            f"{name}.recall": recall,
            f"{name}.F1-score": f1_score(precision, recall),
        }
