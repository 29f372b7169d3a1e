"""What costs and metrics share: checking labels and weights, and looking labels up."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.base.errors import DataError
from oarlock.topology.compiler.saturation import tie_breaks
from oarlock.topology.compiler.values import Spec, Value, as_rows
from oarlock.topology.inputs.ragged import SparseRows, poisoned

# The extra outputs of an accuracy that ignores a label: each sample's right and counted positions.
HITS, COUNTED = "accuracy_hits", "accuracy_counted"


class LabelRange(NamedTuple):
    """The labels that a layer can take: one of `classes`, or with none a share from 0 to 1."""

    subject: str
    classes: int | None
    ignored: int | None

    def holds(self, labels: Any) -> Any:
        """Which of these are in range. A real number stands for the class that it truncates to."""
        if self.classes is None:
            return (labels >= 0) & (labels <= 1)
        return (labels > -1) & (labels < self.classes)

    def complaint(self, label: Any) -> str:
        """About a label that is not, going on from its field's name."""
        needed = "takes targets from 0 to 1"
        if self.classes is not None:
            needed = f"has {self.classes} scores, for the labels 0 to {self.classes - 1}"
        ignores = "" if self.ignored is None else f", and ignores {self.ignored}"
        subject = self.subject[0].lower() + self.subject[1:]
        return f"has the label {label:g}, but {subject} {needed}{ignores}. Correct one of the two."


class LabelReader(ABC):
    """A layer whose second input is labels of any type, which the feeder then has to check."""

    @abstractmethod
    def label_range(self) -> LabelRange | None:
        """What they must be, if anything."""


def label_complaint(prediction: Spec, label: Spec, *, dense: bool) -> str | None:
    """Why `label` cannot be one class of `prediction` or, if `dense`, one value for each class."""
    if prediction.classes is not None:
        return "has integers as its prediction. The prediction comes first, and then the label."
    if prediction.sparse:
        return "has a sparse input as its prediction. The prediction comes first."
    size = prediction.size
    if not label.declared or label.classes == size:
        return None
    if dense and label.classes is None and label.size == size:
        return None
    found = f"integer_value({label.classes})" if label.classes else f"dense, of size {label.size}"
    needed = f"integer_value({size})" + (f" or dense_vector({size})" if dense else "")
    return f"has a prediction of size {size}, so its label must be {needed}, but it is {found}."


def weight_complaint(weights: Sequence[Spec]) -> str | None:
    """Why an optional input cannot be each sample's weight."""
    if any(spec.classes is not None or spec.size != 1 for spec in weights):
        return "needs one real number a sample as its weight. Declare it as dense_vector(1)."
    return None


def dense_labels(label: Value, classes: int, subject: str) -> jax.Array:
    """One value for each class. A label with no declared type may have another width."""
    if label.rows.shape[1] != classes:
        raise DataError(
            f"{subject} needs an integer label or {classes} values a sample, but has "
            f"{label.rows.shape[1]} real value(s). Give the label's type in data_types."
        )
    return label.rows


def marked_classes(label: Value, classes: int, subject: str) -> tuple[jax.Array, jax.Array]:
    """Which classes each row has, and a column of factors that are NaN for a label out of range."""
    if label.holds_ids:
        return jnp.arange(classes)[None] == label.rows, nan_unless_in_range(label.data, classes)
    values = dense_labels(label, classes, subject)
    if isinstance(sparse := label.data, SparseRows):
        # A repeated index adds up in `values`, but repeated ones are still one mark.
        ones = replace(sparse, values=(jnp.asarray(sparse.values) == 1).astype(jnp.float32)).dense()
        return values > 0.5, nan_unless_shares(values - jnp.maximum(ones - 1, 0))
    return values > 0.5, nan_unless_shares(values)


def class_scores(prediction: Value) -> jax.Array:
    """Rows by which to rank the classes. Probabilities tie by rounding where logits do not."""
    return as_rows(prediction.logits[1]) if prediction.logits else prediction.rows


def class_tie_breaks(prediction: Value) -> jax.Array | None:
    """Rows by which to rank the classes whose `class_scores` are equal, if anything tells."""
    return None if prediction.logits else tie_breaks(prediction)


def guess_complaint(prediction: Spec, label: Spec) -> str | None:
    """Why `predicted_ids` of `prediction` cannot be compared with `label`."""
    if label.declared and label.classes is None:
        return (
            "needs an integer_value as its label. The prediction comes first, and then the label."
        )
    if prediction.classes is None:
        # One real number may come with ids, which only its value shows.
        return None if prediction.size == 1 else label_complaint(prediction, label, dense=False)
    if prediction.size != 1:
        return f"needs one predicted class a row, but has {prediction.size}."
    if label.declared and label.classes != prediction.classes:
        return (
            f"has a prediction of {prediction.classes} classes, but its label is "
            f"integer_value({label.classes}). They must be equal."
        )
    return None


def predicted_ids(prediction: Value, subject: str, *, exact: bool) -> jax.Array:
    """Each row's predicted class: its id, or its best score. It is negative for a NaN.

    With `exact`, scores that are equal by saturation alone do not tie.
    """
    if prediction.holds_ids:
        return prediction.rows[:, 0]
    scores = class_scores(prediction)
    if "ids" in prediction.extras:
        ids = as_rows(prediction.extras["ids"])[:, 0]
    elif scores.shape[1] > 1:
        finer = class_tie_breaks(prediction) if exact else None
        is_best = scores == scores.max(axis=1, keepdims=True)
        ids = (scores if finer is None else jnp.where(is_best, finer, -jnp.inf)).argmax(axis=1)
    else:
        raise DataError(
            f"{subject} needs predicted classes, or a score for each class, but its prediction is "
            "one real number a row."
        )
    return poisoned(ids, ~jnp.isnan(scores).any(axis=1))


def label_ids(label: Value, subject: str) -> jax.Array:
    """The labels, which a config with no data types cannot promise to be integers."""
    if not label.holds_ids:
        raise DataError(f"{subject} needs integer labels. Give the label's type in data_types.")
    return label.rows[:, 0]


def pick(rows: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's entry at its label, as a column.

    A label out of range gives NaN, where indexing would silently clamp or wrap it. The trainer
    refuses such labels earlier, but a compiled model may be called without it.
    """
    hit = jnp.arange(rows.shape[1])[None] == labels[:, None]
    picked = jnp.where(hit, rows, 0).sum(axis=1, keepdims=True)
    return picked * nan_unless_in_range(labels, rows.shape[1])


def nan_unless_in_range(labels: jax.Array, classes: int) -> jax.Array:
    """A column of factors: 1 for a label from 0 to `classes - 1`, and NaN for any other."""
    valid = (labels >= 0) & (labels < classes)
    return jnp.where(valid, jnp.float32(1), jnp.float32(jnp.nan))[:, None]


def nan_unless_shares(rows: jax.Array) -> jax.Array:
    """A column of factors: 1 for a row whose values are all from 0 to 1, and NaN for any other."""
    valid = ((rows >= 0) & (rows <= 1)).all(axis=1, keepdims=True)
    return jnp.where(valid, jnp.float32(1), jnp.float32(jnp.nan))
