"""A layer's values as rows of a CSV or JSON Lines file."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np

from oarlock.base.errors import ArgumentError, DataError
from oarlock.cli.runs.feeds import Feed, Feeds
from oarlock.readers.sources.tabular.cells import readings
from oarlock.topology import Hypothesis
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.handlers.rows import as_text


class Columns:
    """The columns for one output: a classifier's best class, and then the layer's values."""

    def __init__(self, graph: Graph, feeds: Feeds, layer: str, alone: bool) -> None:
        self._layer, vertex = layer, graph.vertices[layer]
        spec = vertex.kind.output
        if spec.batch_axis:
            raise ArgumentError(f"Layer {layer!r} has no row for each sample. Choose an --output.")
        self._classes: Sequence[Any] = ()
        self._ids = vertex.kind.conf.type == "maxid" and not spec.steps
        self._whole = bool(spec.steps) or (spec.classes is not None and not self._ids)
        if not self._whole:
            self._classes = classes_of(graph, feeds, vertex.sources[0][0] if self._ids else layer)
        if self._whole or spec.size == 1:
            self.names = [layer]
        elif self._classes and not self._ids:
            best = "prediction" if alone else f"{layer}:prediction"
            self.names = [best, *(f"{layer}:{each}" for each in self._classes)]
        else:
            parts = _target_columns(graph, feeds, layer) or range(spec.size)
            self.names = [f"{layer}:{each}" for each in parts]

    def row(self, value: Any, number: int) -> list[Any]:
        """The cells for the value of one sample."""
        if self._whole:
            return [_plain(value)]
        values = value.reshape(-1)
        if not np.isfinite(values).all() or (self._ids and values.min() < 0):
            raise DataError(
                f"Layer {self._layer!r} is not finite for sample {number}. Look at that sample's "
                "values, and at the weights."
            )
        if self._ids:
            return [self._classes[at] if self._classes else at for at in values.tolist()]
        return [*([self._classes[values.argmax()]] if self._classes else ()), *_plain(values)]


def _labels(graph: Graph, layer: str) -> list[str]:
    """The data layers that a cost compares `layer` with."""
    sources = [[name for name, _ in graph.vertices[cost].sources] for cost in graph.costs]
    return [each[1] for each in sources if each[0] == layer and set(each[1:2]) & set(graph.inputs)]


def classes_of(graph: Graph, feeds: Feeds, layer: str) -> list[Any]:
    """The class of each of a layer's values, or nothing if it is no classifier."""
    kind = graph.vertices[layer].kind
    size = kind.output.size
    for label in _labels(graph, layer):
        if graph.inputs[label].output.classes == size > 1:
            named: list[Any] = list(feeds.get(label, Feed()).classes or range(size))
            return named + [f"(unused {at})" for at in range(len(named), size)]
    if kind.conf.active_type != "softmax":
        return []
    return list(_target_columns(graph, feeds, layer) or range(size))


def _target_columns(graph: Graph, feeds: Feeds, layer: str) -> Sequence[str]:
    size = graph.vertices[layer].kind.output.size
    found = (feeds.get(label, Feed()).columns for label in _labels(graph, layer))
    return next((columns for columns in found if len(columns) == size), ())


def _plain(value: Any) -> Any:
    """In Python's types, with the fewest digits that give the same float32."""
    if isinstance(value, Hypothesis):
        return value._asdict()
    if isinstance(value, list) or np.ndim(value):
        return [_plain(each) for each in value]
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def write_csv(stream: TextIO, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A header and the rows. A spreadsheet takes none of their text for a formula."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(as_text, names))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value if readings(value) else as_text(value)
    return json.dumps(value) if isinstance(value, list | dict | bool) else value


def write_json_lines(stream: TextIO, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """An object for each row."""
    for row in rows:
        stream.write(json.dumps(dict(zip(names, row, strict=True))) + "\n")
