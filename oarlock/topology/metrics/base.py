"""What a metric kind is, and the arithmetic that several of them share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.proto import EvaluatorConfig
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.consumer import Consumer


class MetricKind(Consumer):
    """A type of evaluator. One instance is made for each evaluator of the type.

    Attributes:
        width: How many numbers `statistics` returns, to be summed over batches. With None it
            returns a matrix instead, and `results` gets all batches' matrices, one below the other.
        spellings: Other endings under which a figure is found, each with the reported ending.
    """

    width: int | None
    spellings: ClassVar[Mapping[str, str]] = {}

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


def row_weights(lead: Value, weight: Sequence[Value]) -> jax.Array:
    """Each row's weight, from an optional input. That of padding is 0."""
    return jnp.where(lead.valid, weight[0].rows[:, 0] if weight else jnp.float32(1), 0)


def weighted_total(values: jax.Array, lead: Value, weight: Sequence[Value]) -> jax.Array:
    """The weighted sum of one value a row, and the sum of the weights."""
    weights = row_weights(lead, weight)
    return jnp.stack([(jnp.where(lead.valid, values, 0) * weights).sum(), weights.sum()])


def ratio(part: float, whole: float) -> float:
    """`part / whole`, or 0 if there is no whole."""
    return part / whole if whole else 0.0


def f1_score(precision: float, recall: float) -> float:
    """Their harmonic mean."""
    return ratio(2 * precision * recall, precision + recall)


class MeanMetric(MetricKind):
    """One figure, whose statistics are a total and what to divide it by.

    The mean of nothing is NaN, or by Paddle's rules 0.
    """

    width = 2

    def results(self, name: str, statistics: NDArray[np.float64]) -> dict[str, float]:
        total, whole = statistics.tolist()
        return {name: np.nan if self.conf.sklearn_rules and not whole else ratio(total, whole)}
