"""A layer's values as rows of a CSV or JSON Lines file."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np

from oarlock.base.cells import readings
from oarlock.base.errors import ArgumentError, DataError
from oarlock.topology import Hypothesis
from oarlock.topology.compiler.classes import classes_of, labels_of, target_columns
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.handlers.rows import as_text
from oarlock.trainer.inference import predictions


class Columns:
    """The columns for one output: the best class or the one number, and then the layer's values."""

    def __init__(self, graph: Graph, layer: str, alone: bool) -> None:
        self._layer, vertex = layer, graph.vertices[layer]
        spec = vertex.kind.output
        if spec.batch_axis:
            raise ArgumentError(f"Layer {layer!r} has no row for each sample. Choose an --output.")
        self._ids = vertex.kind.conf.type == "maxid" and not spec.steps
        self._whole = bool(spec.steps) or (spec.classes is not None and not self._ids)
        scores = vertex.sources[0][0] if self._ids else layer
        self._classes: Sequence[Any] = () if self._whole else classes_of(graph, scores)
        if self._classes and isinstance(self._classes[0], bool):
            written = labels_of(graph, scores)[0].conf.columns_conf.vocabulary
            self._classes = [*written, *self._classes[len(written) :]]
        is_number = alone and spec.size == 1 and not (self._whole or self._ids)
        self._twice = is_number and layer != "prediction" and layer in predictions(graph)
        if self._whole or spec.size == 1:
            self.names = ["prediction"] * self._twice + [layer]
        elif self._classes and not self._ids:
            best = "prediction" if alone else f"{layer}:prediction"
            self.names = [best, *(f"{layer}:{each}" for each in self._classes)]
        else:
            parts = target_columns(graph, layer) or range(spec.size)
            self.names = [f"{layer}:{each}" for each in parts]

    def row(self, value: Any, number: int) -> list[Any]:
        """The cells for the value of one sample."""
        if self._whole:
            return [_plain(value)]
        values = value.reshape(-1)
        if not np.isfinite(values).all() or (self._ids and values.min() < 0):
            raise not_finite(self._layer, number)
        if self._ids:
            return [self._classes[at] if self._classes else at for at in values.tolist()]
        best = [self._classes[values.argmax()]] if self._classes else []
        return best + _plain(values) * (1 + self._twice)  # type: ignore[no-any-return]


def not_finite(layer: str, number: int) -> DataError:
    """The error for a sample, counted from 1, that has no prediction."""
    return DataError(
        f"Layer {layer!r} is not finite for sample {number}. Look at that sample's values, and at "
        "the weights."
    )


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
