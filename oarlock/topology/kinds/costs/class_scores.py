"""What the layers share that hold scores along an axis against a label for each position."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.values import Value
from oarlock.topology.kinds.array.base import ArrayKind, as_ids
from oarlock.topology.kinds.base import Run
from oarlock.topology.kinds.costs.labels import LabelRange, LabelReader


class Positions(NamedTuple):
    """Arrays of [rows, positions before the class axis, classes or 1, positions after it].

    Attributes:
        is_label: Marks each position's labelled class.
        counted: Whether a position's label is not the ignored one.
        fault: NaN for a counted position whose label is no class, and otherwise 0.
    """

    scores: jax.Array
    is_label: jax.Array
    counted: jax.Array
    fault: jax.Array

    def at_label(self, values: jax.Array) -> jax.Array:
        """Of one value for each score, that of the labelled class."""
        return jnp.where(self.is_label, values, 0).sum(axis=2, keepdims=True)


class ClassScores(ArrayKind, LabelReader):
    """Its inputs are scores and labels."""

    def check_scores(self, most: int = 2) -> None:
        """Set `layout`, the lengths before, of and after the class axis."""
        self.expect_inputs(2, most)
        self.refuse_sequences()
        shape, at = self.real_input(0).shape, self.checked_axis() - 1
        self.layout = math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :])
        self.labels_input(1, self.layout[0] * self.layout[2])

    def check_rows(self) -> None:
        """Set `layout` for rows whose values are all classes, with one label each."""
        self.expect_inputs(2)
        self.refuse_sequences()
        self.labels_input(1, 1)
        self.layout = 1, self.real_input(0).size, 1

    def label_range(self) -> LabelRange:
        return LabelRange(self.subject, self.layout[1], ignored_label(self))

    def positions(self, inputs: Sequence[Value]) -> Positions:
        before, classes, after = self.layout
        scores = inputs[0].data.reshape(-1, *self.layout)
        labels = as_ids(inputs[1].data).reshape(len(scores), before, 1, after)
        counted = not_ignored(self, labels)
        fault = jnp.where(counted & ((labels < 0) | (labels >= classes)), jnp.nan, 0)
        return Positions(scores, labels == jnp.arange(classes)[None, None, :, None], counted, fault)


def ignored_label(kind: ArrayKind) -> int | None:
    """The layer's `ignore_label`, if it has one."""
    return kind.settings.ignore_label if kind.settings.HasField("ignore_label") else None


def not_ignored(kind: ArrayKind, labels: jax.Array) -> jax.Array:
    """Which of these integers are not the layer's `ignore_label`."""
    ignored = ignored_label(kind)
    return jnp.ones(labels.shape, bool) if ignored is None else labels != ignored


def shares(terms: jax.Array, divisor: jax.Array | float, run: Run) -> jax.Array:
    """One value for each sample, whose mean is the sum of `terms` over `divisor`, or over 1."""
    y = terms.reshape(len(terms), -1).sum(axis=1, keepdims=True)
    y *= len(y) / jnp.maximum(jnp.asarray(divisor, y.dtype), 1)
    return y if len(y) == run.num_samples else jnp.full((run.num_samples, 1), y.mean())
