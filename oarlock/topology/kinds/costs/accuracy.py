"""The share of positions whose label is among the best scores, as a layer's value."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from oarlock.topology.builder.node import Layer
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import array_layer
from oarlock.topology.kinds.base import Run, layer_kind
from oarlock.topology.kinds.costs.class_scores import ClassScores, shares
from oarlock.topology.kinds.costs.labels import COUNTED, HITS

__all__ = ["accuracy"]


def accuracy(
    input: Layer,
    label: Layer,
    function: str = "overall",
    name: str | None = None,
    *,
    k: int = 1,
    axis: int = 1,
    ignore_label: int | None = None,
) -> Layer:
    """The share of labels that are among the `k` best scores along `axis`. Ties favour the later.

    "overall" gives one value a sample, whose mean is that share, so `evaluator.sum` reports it.
    "by_class" gives one row, with the share for each true class.
    """
    settings = {"function": function, "k": k, "axis": axis, "ignore_label": ignore_label}
    return array_layer("accuracy", name, [input, label], **settings)


@layer_kind("accuracy")
class Accuracy(ClassScores):
    """It is 0 where nothing is counted, and NaN for a label that is no class."""

    def setup(self) -> Spec:
        self.check_scores()
        self.by_class, classes = self.chosen({"overall": False, "by_class": True}), self.layout[1]
        if not 1 <= self.settings.k <= classes:
            raise self.error(f"takes the best {self.settings.k} of {classes} classes.")
        if self.settings.HasField("ignore_label") and not self.by_class:
            self.extras = dict.fromkeys((HITS, COUNTED), Spec((1,)))
        return Spec((classes if self.by_class else 1,))

    def forward(
        self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run
    ) -> jax.Array | Value:
        found = self.positions(inputs)
        own = found.at_label(found.scores)
        up_to_label = jax.lax.cumsum(found.is_label.astype(jnp.int32), 2, reverse=True) > 0
        ahead = jnp.where(up_to_label, found.scores > own, found.scores >= own)
        hits = (ahead.sum(axis=2, keepdims=True) < self.settings.k) & ~jnp.isnan(own)
        if not self.by_class:
            right = (hits & found.counted) + found.fault
            terms = {HITS: right, COUNTED: found.counted.astype(jnp.float32)}
            extras = {name: shares(terms[name], len(right), run) for name in self.extras}
            return Value(shares(right, found.counted.sum(), run), extras=extras)
        occurs = found.is_label & found.counted
        counts = jnp.maximum(occurs.sum(axis=(0, 1, 3)), 1)
        return ((hits & occurs) + found.fault).sum(axis=(0, 1, 3))[None] / counts[None]
