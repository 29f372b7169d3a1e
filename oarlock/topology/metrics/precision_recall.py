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


class PrecisionRecall(MetricKind):
    """From three weighted counts for each class: its hits, its predictions and its labels.

    With an integer label the best class is predicted, and with several labels a row every class
    that reaches the threshold. As in Paddle, an empty denominator gives 1.
    """

    spellings: ClassVar[Mapping[str, str]] = {".recall": ".recal"}

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        self.expect_inputs(2, 3)
        prediction, label = inputs[:2]
        self._multi_label = label.declared and label.classes is None
        self._classes = label.classes or prediction.classes or prediction.size
        chosen = self.conf.positive_label
        self._reported = slice(None) if chosen == -1 else slice(chosen, chosen + 1)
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
            ids, labels = predicted_ids(prediction, self.subject), label_ids(label, self.subject)
            terms = (weights * (ids == labels), labels), (weights, ids), (weights, labels)
            counts = [jax.ops.segment_sum(amounts, at, classes) for amounts, at in terms]
            unknown = (jnp.minimum(ids, labels) < 0) | (jnp.maximum(ids, labels) >= classes)
        faults = ((unknown | ~jnp.isfinite(weights)) & prediction.valid).sum(dtype=jnp.float32)
        return jnp.concatenate([*(each[self._reported] for each in counts), faults[None]])

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        counts = statistics[:-1].reshape(3, -1)
        precision, recall, f1 = _scores(np.full_like(counts, np.nan) if statistics[-1] else counts)
        if self.conf.positive_label != -1:
            return {f"{name}.precision": precision, f"{name}.recal": recall, f"{name}.F1-score": f1}
        micro = _scores(counts.sum(axis=1, keepdims=True) * (np.nan if statistics[-1] else 1))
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
    """The means of the classes' precisions and recalls, and the F1 of those two."""
    hits, totals = counts[:1], counts[1:]
    shares = np.divide(hits, totals, out=np.ones_like(totals), where=totals != 0)
    precision, recall = shares.mean(axis=1).tolist()
    return precision, recall, f1_score(precision, recall)
