"""Checking labels against the scores that they meet, where their type alone does not."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.inputs.fields import Field, IntegerField, ItemField, Unfit
from oarlock.topology.kinds.costs.labels import LabelRange, LabelReader


class LabelField(ItemField):
    """A field whose values must also be in the ranges of the layers that read them."""

    def __init__(self, field: ItemField, ranges: Sequence[LabelRange]) -> None:
        self._field, self._ranges, self.name = field, ranges, field.name

    def take(self, value: Any) -> Any:
        return self._field.take(value)

    def take_all(self, column: Any) -> Any:
        taken = self._field.take_all(column)
        if isinstance(taken, np.ndarray) and len(taken):
            self._check(taken)
        return taken

    def unstack(self, batch: NDArray[Any]) -> list[Any]:
        return self._field.unstack(batch)

    def stack(self, taken: list[Any]) -> Any:
        self._check(labels := self._field.stack(taken))
        return labels

    def _check(self, labels: NDArray[Any]) -> None:
        low, high = labels.min(), labels.max()
        for allowed in self._ranges:
            if allowed.holds(low) and allowed.holds(high):
                continue
            rows = labels.reshape(len(labels), -1)
            # A NaN is left to be reported as a divergence, as in any other field.
            stray = ~(allowed.holds(rows) | np.isnan(rows))
            if allowed.ignored is not None:
                stray &= np.trunc(rows) != allowed.ignored
            if stray.any():
                raise Unfit(allowed.complaint(rows[stray][0]), int(stray.any(axis=1).argmax()))


def checked_field(graph: Graph, name: str, layers: Collection[str]) -> Field:
    """The field of a data layer, which refuses labels that one of `layers` has no class for."""
    field, holders = field_for(graph.inputs[name]), {name}
    ranges: list[LabelRange] = []
    for layer, vertex in graph.vertices.items():
        kind, reads = vertex.kind, [source in holders for source, _ in vertex.sources]
        if kind.conf.type == "reshape" and reads[0]:
            holders.add(layer)
        elif isinstance(kind, LabelReader) and reads[1] and layer in layers:
            ranges += filter(None, [kind.label_range()])
    field.fine_lengths = any(
        graph.vertices[layer].kind.options.get("fine_lengths")
        for layer in graph.code
        if layer in graph.vertices
    )
    if isinstance(field, IntegerField):
        ranges = [each for each in ranges if not each.holds(field.classes - 1)]
    return LabelField(field, ranges) if ranges and isinstance(field, ItemField) else field
