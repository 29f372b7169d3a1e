"""The shares of rows and of sequences that are classified wrongly."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.inputs.ragged import whole_samples
from oarlock.topology.kinds.costs.labels import (
    class_scores,
    class_tie_breaks,
    guess_complaint,
    label_complaint,
    label_ids,
    marked_classes,
    pick,
    predicted_ids,
    weight_complaint,
)
from oarlock.topology.metrics.base import (
    MeanMetric,
    weighted_total,
)


class ClassificationError(MeanMetric):
    """The weighted share of rows whose label is not among the `top_k` predictions.

    Ties go to the lower class, as in argmax, but among several best to the higher, as in
    scikit-learn's `top_k_accuracy_score`. A NaN prediction is wrong. With dense labels it is the
    share of columns on the wrong side of the threshold.
    """

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        if len(inputs) not in (2, 3):
            return f"takes a prediction, a label and perhaps a weight, not {len(inputs)} input(s)."
        if not 1 <= self.conf.top_k <= inputs[0].size:
            return f"has top_k {self.conf.top_k}, which must be from 1 to {inputs[0].size}."
        return self.pair_complaint(*inputs[:2]) or weight_complaint(inputs[2:])

    def pair_complaint(self, prediction: Spec, label: Spec) -> str | None:
        """Why the label does not go with the prediction."""
        return label_complaint(prediction, label, dense=True)

    def errors(self, prediction: Value, label: Value) -> jax.Array:
        """How wrong each row is, from 0 to 1."""
        if not label.holds_ids:
            scores = prediction.rows
            has, valid = marked_classes(label, scores.shape[1], self.subject)
            wrong = ((scores > self.conf.classification_threshold) != has) | jnp.isnan(scores)
            # Added, since XLA makes a product with booleans a choice, which would drop a NaN.
            return wrong.mean(axis=1, dtype=jnp.float32) + (valid[:, 0] - 1)
        scores = class_scores(prediction)
        own = pick(scores, label.data)
        classes, exact = jnp.arange(scores.shape[1])[None], self.conf.sklearn_rules
        wins_tie = classes > label.rows if exact and self.conf.top_k > 1 else classes < label.rows
        if exact and (finer := class_tie_breaks(prediction)) is not None:
            own_finer = pick(finer, label.data)
            wins_tie = (finer > own_finer) | ((finer == own_finer) & wins_tie)
        ahead = (scores > own) | ((scores == own) & wins_tie)
        unknown = (jnp.isnan(scores) | jnp.isnan(own)).any(axis=1)
        return ((ahead.sum(axis=1) >= self.conf.top_k) | unknown).astype(jnp.float32)

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        return weighted_total(self.errors(*inputs[:2]), inputs[0], inputs[2:])


class SequenceError(ClassificationError):
    """The weighted share of samples with any wrong step. The prediction may also be of ids."""

    rowwise = False

    def pair_complaint(self, prediction: Spec, label: Spec) -> str | None:
        self.sequence_input(1, len(self.sequence_input(0).steps))
        self.pair_steps(0, 1)
        for index in range(2, len(self.inputs)):
            self.sequence_input(index, 0)
        if self._compares_ids:
            return guess_complaint(prediction, label)
        return super().pair_complaint(prediction, label)

    @property
    def _compares_ids(self) -> bool:
        prediction, label = self.inputs[:2]
        return prediction.classes is not None or (prediction.size == 1 and bool(label.classes))

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        prediction, label = inputs[:2]
        if self._compares_ids:
            ids = predicted_ids(prediction, self.subject, exact=self.conf.sklearn_rules)
            errors = ((ids != label_ids(label, self.subject)) | (ids < 0)).astype(jnp.float32)
        else:
            errors = self.errors(prediction, label)
        wrong = jnp.sign(whole_samples(prediction.levels).sum(errors))
        return weighted_total(wrong, Value(wrong), inputs[2:])
