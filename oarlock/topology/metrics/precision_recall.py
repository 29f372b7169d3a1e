"""Precision, recall and F1, for one class or averaged over all."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.costs.labels import (
    guess_complaint,
    label_complaint,
    label_ids,
    marked_classes,
    predicted_ids,
    weight_complaint,
)
from oarlock.topology.metrics.base import (
    MetricKind,
    f1_score,
    row_weights,
)

# Stands for no predictions of a class that counts all the same, as one in rows of weight 0 does.
# No share is changed by it.
_TRACE = 1e-36


class PrecisionRecall(MetricKind):
    """From three weighted counts for each class: its hits, its predictions and its labels.

    With an integer label the best class is predicted, and with several labels a row every class
    that reaches the threshold. An empty denominator gives 0, and with an integer label a class that
    is neither predicted nor labelled is left out of the means. By Paddle's rules it gives 1, and
    every class counts.
    """

    spellings: ClassVar[Mapping[str, str]] = {".recall": ".recal"}

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(2, 3)
        prediction, label = inputs[:2]
        self._multi_label = label.declared and label.classes is None
        self._classes = label.classes or prediction.classes or prediction.size
        chosen = self.conf.positive_label
        self._reported = slice(None) if chosen == -1 else slice(chosen, chosen + 1)
        self._averages_present = chosen == -1 and not self._multi_label
        self.width = 3 * (self._classes if chosen == -1 else 1) + 1
        if self._multi_label:
            complaint = label_complaint(prediction, label, dense=True)
        else:
            complaint = guess_complaint(prediction, label)
        if not complaint and not -1 <= chosen < self._classes:
            return f"has positive_label {chosen}, which must be from 0 to {self._classes - 1}."
        return complaint or weight_complaint(inputs[2:])

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        """The counts, and then the number of rows that could not be judged."""
        prediction, label = inputs[:2]
        weights, classes = row_weights(prediction, inputs[2:]), self._classes
        if self._multi_label:
            has, valid = marked_classes(label, classes, self.subject)
            said = prediction.rows >= self.conf.classification_threshold
            counts = [(each * weights[:, None]).sum(axis=0) for each in (said & has, said, has)]
            unknown = jnp.isnan(prediction.rows * valid).any(axis=1)
        else:
            ids = predicted_ids(prediction, self.subject, exact=self.conf.sklearn_rules)
            labels = label_ids(label, self.subject)
            terms = (weights * (ids == labels), labels), (weights, ids), (weights, labels)
            counts = [jax.ops.segment_sum(amounts, at, classes) for amounts, at in terms]
            unknown = (jnp.minimum(ids, labels) < 0) | (jnp.maximum(ids, labels) >= classes)
        if self.conf.sklearn_rules:
            if self._averages_present:
                real = prediction.valid.astype(jnp.float32)
                counted = sum(jax.ops.segment_sum(real, at, classes) for at in (ids, labels)) > 0
            else:
                counted = (weights != 0).any()
            counts[1] = jnp.where(counted & (counts[1] == 0), _TRACE, counts[1])
        faults = ((unknown | ~jnp.isfinite(weights)) & prediction.valid).sum(dtype=jnp.float32)
        return jnp.concatenate([*(each[self._reported] for each in counts), faults[None]])

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        counts, scores = statistics[:-1].reshape(3, -1), _paddles_scores
        undefined = bool(statistics[-1])
        if self.conf.sklearn_rules:
            undefined |= not counts[2 if self._averages_present else slice(1, 3)].any()
            counts = counts[:, counts.any(axis=0)] if self._averages_present else counts
            scores = _scores
        if undefined:
            counts = np.full((3, 1), np.nan)
        precision, recall, f1 = scores(counts)
        if self.conf.positive_label != -1:
            return {f"{name}.precision": precision, f"{name}.recal": recall, f"{name}.F1-score": f1}
        micro = scores(counts.sum(axis=1, keepdims=True))
        figures = {
            "macro-average-precision": precision,
            "macro-average-recall": recall,
            "macro-average-F1-score": f1,
            "micro-average-precision": micro[0],
        }
        # With one label a row, all three micro averages are the accuracy.
        if self._multi_label:
            figures |= {"micro-average-recall": micro[1], "micro-average-F1-score": micro[2]}
        return {f"{name}.{key}": figure for key, figure in figures.items()}


def _scores(counts: NDArray[np.float64]) -> tuple[float, float, float]:
    """The means of the classes' precisions, recalls and F1 scores."""
    totals = np.stack([counts[1], counts[2], counts[1:].mean(axis=0)])
    shares = np.divide(counts[:1], totals, out=np.zeros_like(totals), where=totals != 0)
    precision, recall, f1 = shares.mean(axis=1).tolist()
    return precision, recall, f1


def _paddles_scores(counts: NDArray[np.float64]) -> tuple[float, float, float]:
    """The means of the classes' precisions and recalls, and the F1 of those two."""
    hits, totals = counts[:1], counts[1:]
    shares = np.divide(hits, totals, out=np.ones_like(totals), where=totals != 0)
    precision, recall = shares.mean(axis=1).tolist()
    return precision, recall, f1_score(precision, recall)
