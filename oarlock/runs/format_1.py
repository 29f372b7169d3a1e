"""Runs of format 1, which kept columns, classes and scales in run.json, beside the topology."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import readers
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.readers import Reader
from oarlock.runs import samples
from oarlock.runs.feeds import Feed, Feeds, is_class, is_dense, targets_of, with_columns
from oarlock.runs.images import ImageSource
from oarlock.topology.compiler.graph import Graph

_BYTES_PER_FIELD = 300


@dataclass(frozen=True)
class StoredFeed:
    """An entry of `feeds` in run.json."""

    columns: list[str]
    image: list[int]
    classes: list[Any]
    mean: list[float]
    scale: list[float]
    dtype: str = "float32"


def feeds_of(stored: Mapping[str, StoredFeed], graph: Graph, missing: float | None) -> Feeds:
    """Those with which `whole` makes the topology predict as the run did."""
    feeds, targets = {}, targets_of(graph)
    for name, data in graph.inputs.items():
        if (old := stored.get(name)) is None:
            continue
        kind = "numbers" if is_dense(data) else "class" if is_class(data) else "list"
        conf = ColumnsConfig(
            kind="image" if old.image else kind,
            columns=old.columns,
            vocabulary=map(str, old.classes),
            value_type="int" if old.classes and isinstance(old.classes[0], int) else "str",
            offsets=old.mean if old.dtype == "float64" else (),
            image_shape=old.image,
        )
        offsets, fill = np.array(conf.offsets or [0.0] * data.output.size), []
        if conf.kind == "numbers" and missing is not None and name not in targets:
            conf.takes_empty, fill = True, (missing - offsets).tolist()
        mean = (old.mean - offsets).tolist() if old.mean else []
        feeds[name] = Feed(conf, fill=fill, mean=mean, scale=old.scale, scaled_for_costs=True)
    return feeds


class Samples:
    """Single samples for the run's own topology, in the order that its checkpoints know.

    Attributes:
        digest: That of run.json, or None where a list's numbers may have changed their type.
    """

    def __init__(
        self,
        source: samples.Source,
        graph: Graph,
        stored: Mapping[str, StoredFeed],
        feeds: Feeds,
        rows: Any,
    ) -> None:
        self._source, self._stored, self._rows = source, stored, rows
        self._layers = {n: with_columns(graph.inputs[n], feeds[n].conf) for n in stored}
        digest, size, self.count = hashlib.sha256(), 0, int(rows.sum())
        held: list[dict[str, Any]] = []
        for sample in self._raw():
            for value in sample.values():
                is_array = isinstance(value, np.ndarray)
                content = value.tobytes() if is_array else f"{value};".encode()
                digest.update(content)
                size += _BYTES_PER_FIELD + len(content) * (1 if is_array else 10)
            if size <= samples.HELD_BYTES or not held:
                held.append(self._standardized(sample))
        specs = [data.output for data in self._layers.values()]
        has_reals = any((it.steps or it.sparse) and not it.classes for it in specs)
        self.digest = None if has_reals else digest.hexdigest()
        self.window = self.count if isinstance(source, ImageSource) else len(held)
        self._held = held if len(held) == self.count else None

    def in_order(self, batch_size: int) -> Reader[Any]:
        """A reader of samples."""
        return lambda: iter(self._held or map(self._standardized, self._raw()))

    def shuffled(self, batch_size: int, seed: int, least: int = 0) -> Reader[Any]:
        """The same, with an order of its own for each pass."""
        if self._held or not isinstance(self._source, ImageSource):
            return readers.shuffle(self.in_order(batch_size), self.window, seed)
        numbers = readers.shuffle(range(self.count), self.count, seed)
        return lambda: (next(self._raw(np.arange(self.count) == at)) for at in numbers())

    def _raw(self, rows: Any = None) -> Iterator[dict[str, Any]]:
        exact = {} if isinstance(self._source, ImageSource) else {"exact": True}
        for block in self._source.blocks(
            self._layers, self._rows if rows is None else rows, **exact
        ):
            columns = [self._column(name, held) for name, held in block.items()]
            yield from (dict(zip(block, row, strict=True)) for row in zip(*columns, strict=True))

    def _column(self, name: str, held: Any) -> Any:
        if not isinstance(held, np.ndarray):
            return held.to_pylist()
        return held.tolist() if held.ndim == 1 else held.astype(self._stored[name].dtype)

    def _standardized(self, sample: dict[str, Any]) -> dict[str, Any]:
        for name, old in self._stored.items():
            if old.mean:
                mean, scale = np.array([old.mean, old.scale], old.dtype)
                sample[name] = ((sample[name] - mean) / scale).astype(np.float32)
        return sample
