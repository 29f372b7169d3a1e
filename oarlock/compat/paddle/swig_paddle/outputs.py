"""From layers' values to slots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.compat.paddle.swig_paddle.arguments import Slot
from oarlock.compat.paddle.swig_paddle.arrays import IVector, Matrix
from oarlock.topology.compiler.compiled import Outcome
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.groups.hypotheses import Beams, Hypothesis
from oarlock.topology.inputs.ragged import Levels, Packed


def results(graph: Graph, outcome: Outcome, name: str) -> tuple[Any, Any]:
    """Inside the compiled function: a layer's result, and a second one that Paddle gives too."""
    vertex, value = graph.vertices[name], outcome.values[name]
    if vertex.kind.conf.type == "maxid":
        return value.result(), outcome.values[vertex.sources[0][0]].rows
    labelled = vertex.kind.conf.type == "crf_decoding" and len(vertex.sources) > 1
    return value.result(), value.extras["ids"] if labelled else None


def slot_for(result: Any, second: Any = None) -> Slot:
    """On the host: the slot of what `results` gave."""
    if isinstance(result, Beams):
        return _generated(result)
    slot = Slot()
    rows = np.asarray(result.data if isinstance(result, Packed) else result)
    if isinstance(result, Packed):
        rows = rows[: set_starts(slot, result.levels)]
    if rows.ndim == 4:
        slot.height, slot.width = rows.shape[2:]
    rows = rows.reshape(len(rows), int(np.prod(rows.shape[1:])))
    other = None if second is None else np.asarray(second)[: len(rows)]
    if rows.dtype.kind == "i":
        slot.ids = IVector.create(rows.ravel())
        if other is not None:
            slot.scores = Matrix(np.take_along_axis(other, rows.clip(0), axis=1))
    else:
        slot.value = Matrix.createDenseFromNumpy(rows)
        slot.ids = None if other is None else IVector.create(other)
    return slot


def set_starts(slot: Slot, levels: Levels) -> int:
    """Record where sequences start, and return the number of rows that are not padding."""
    return _set_lengths(slot, [np.asarray(level.lengths) for level in levels])


def _set_lengths(slot: Slot, lengths: Sequence[Any]) -> int:
    outer, *inner = (np.cumsum([0, *each]) for each in lengths)
    slot.starts = IVector.create(inner[0][outer] if inner else outer)
    slot.sub_starts = IVector.create(inner[0][: outer[-1] + 1]) if inner else None
    return int(inner[0][outer[-1]] if inner else outer[-1])


def _generated(beams: Beams) -> Slot:
    """With several results a sample, each is its length, its tokens and -1."""
    found, several = beams.unpack(), beams.scores.shape[1] > 1
    searches: list[list[Hypothesis]] = (
        [s for each in found for s in each] if beams.levels else found
    )
    ids = [
        [id for tokens, _ in paths for id in ([len(tokens), *tokens, -1] if several else tokens)]
        for paths in searches
    ]
    slot = Slot(ids=IVector.create([id for each in ids for id in each]))
    _set_lengths(slot, [map(len, each) for each in ([found, ids] if beams.levels else [ids])])
    if several:
        scores = np.full((len(searches), beams.scores.shape[1]), -np.inf, np.float32)
        for row, paths in zip(scores, searches, strict=True):
            row[: len(paths)] = [score for _, score in paths]
        slot.scores, slot.has_beams = Matrix(scores), True
    return slot
