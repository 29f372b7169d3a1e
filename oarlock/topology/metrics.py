"""Metric kinds. Each sums statistics over batches, so the batch size never changes its result."""

from abc import abstractmethod
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ConfigError, choices
from oarlock.proto import EvaluatorConfig
from oarlock.topology.consumer import Consumer
from oarlock.topology.labels import dense_labels, label_complaint, pick, weight_complaint
from oarlock.topology.values import Spec, Value, as_rows


class MetricKind(Consumer):
    """A type of evaluator. One instance is made for each evaluator of the type.

    Attributes:
        width: How many numbers `statistics` returns, to be summed over batches. With None it
            returns a matrix instead, and `results` gets all batches' matrices, one below the other.
    """

    width: int | None

    def __init__(self, conf: EvaluatorConfig, inputs: Sequence[Spec]) -> None:
        self.conf = conf
        super().__init__(inputs)
        if complaint := self.complaint(inputs):
            raise self.error(complaint)

    @property
    def subject(self) -> str:
        conf = self.conf
        return f"Evaluator {conf.name!r}" if conf.name else f"This {conf.type} evaluator"

    def source_name(self, index: int) -> str:
        return self.conf.input_layers[index] if self.conf.input_layers else ""

    @abstractmethod
    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        """What is wrong with these inputs, if anything."""

    @abstractmethod
    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        """This batch's numbers, which must leave out the rows that are not `valid`."""

    @abstractmethod
    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        """The figures to report, from summed statistics."""


class ClassificationError(MetricKind):
    """The weighted share of samples whose label is not among the `top_k` predictions.

    Ties go to the lower class, as in argmax, and a NaN prediction is wrong. With dense labels it
    is the share of columns on the wrong side of the threshold.
    """

    width = 2

    def complaint(self, inputs: Sequence[Spec]) -> str | None:
        if len(inputs) not in (2, 3):
            return f"takes a prediction, a label and perhaps a weight, not {len(inputs)} input(s)."
        prediction, label = inputs[:2]
        if not 1 <= self.conf.top_k <= prediction.size:
            return f"has top_k {self.conf.top_k}, which must be from 1 to {prediction.size}."
        return label_complaint(prediction, label, dense=True) or weight_complaint(inputs[2:])

    def statistics(self, inputs: Sequence[Value]) -> jax.Array:
        prediction, label = inputs[:2]
        if label.holds_ids:
            # Probabilities tie by rounding where their logits do not.
            scores = as_rows(prediction.logits[1]) if prediction.logits else prediction.rows
            own = pick(scores, label.data)
            earlier = jnp.arange(scores.shape[1])[None] < label.rows
            ahead = (scores > own) | ((scores == own) & earlier)
            unknown = (jnp.isnan(scores) | jnp.isnan(own)).any(axis=1)
            wrong = (ahead.sum(axis=1) >= self.conf.top_k) | unknown
            errors = wrong.astype(jnp.float32)
        else:
            scores = prediction.rows
            has = dense_labels(label, scores.shape[1], f"Evaluator {self.conf.name!r}") > 0.5
            wrong = ((scores > self.conf.classification_threshold) != has) | jnp.isnan(scores)
            errors = wrong.astype(jnp.float32).mean(axis=1)
        weights = inputs[2].rows[:, 0] if len(inputs) == 3 else jnp.ones_like(errors)
        weights = jnp.where(prediction.valid, weights, 0)
        return jnp.stack([(errors * weights).sum(), weights.sum()])

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        wrong, total = statistics.tolist()
        return {name: wrong / total if total else 0.0}


METRIC_KINDS: dict[str, type[MetricKind]] = {"classification_error": ClassificationError}


def metric_kind_of(conf: EvaluatorConfig) -> type[MetricKind]:
    """The class that runs an evaluator."""
    if conf.type not in METRIC_KINDS:
        raise ConfigError(
            f"Evaluator {conf.name!r} has type {conf.type!r}, which oarlock cannot run. "
            f"{choices(conf.type, METRIC_KINDS)}"
        )
    return METRIC_KINDS[conf.type]
