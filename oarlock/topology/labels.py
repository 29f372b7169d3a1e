"""What costs and metrics share: checking labels and weights, and looking labels up."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.base.errors import DataError
from oarlock.topology.values import Spec, Value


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
