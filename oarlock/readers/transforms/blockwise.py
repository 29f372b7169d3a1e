"""What the decorators do to samples, done to blocks of them. The order is the same either way."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.readers.blocks import Blocks, numbers_of

_BYTES_AT_ONCE = 1 << 22


def first_rows(blocks: Blocks, count: int) -> Blocks:
    """The first `count` samples."""
    with closing(blocks):
        while count > 0 and (block := next(blocks, None)) is not None:
            yield block[:count]
            count -= len(block)


def shuffled(
    blocks: Blocks, size: int, slots: Callable[[], NDArray[Any]], random: np.random.Generator
) -> Blocks:
    """Through a sliding buffer of `size` samples.

    Args:
        slots: Draws the places in the buffer that the next samples take.
        random: Orders what is left in the buffer at the end.
    """
    held, drawn, schema = None, np.zeros(0, np.int64), None
    with closing(blocks):
        # The buffer is copied once for each run, so a run is at least as long.
        for run in _runs(blocks, size):
            schema = schema or run[0].schema
            both = pa.concat_batches([*([] if held is None else [held]), *map(_widened, run)])
            run.clear()
            if (count := len(both) - size) <= 0:
                held = both
                continue
            parts, have = [drawn], len(drawn)
            while have < count:
                parts.append(slots())
                have += len(parts[-1])
            drawn = np.concatenate(parts)
            leaving, staying = _exchange(drawn[:count], size)
            held, drawn = _take(both, staying), drawn[count:]
            yield from _in_blocks(both, leaving, schema)
    if held is not None:
        yield from _in_blocks(held, random.permutation(len(held))[::-1], schema)


def _exchange(slots: NDArray[Any], size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of a buffer's samples and those after them, which each arrival pushes out, and which stay."""
    order = np.argsort(slots, kind="stable")
    follows = np.flatnonzero(slots[order[1:]] == slots[order[:-1]])
    leaving, staying = slots.copy(), np.arange(size)
    leaving[order[follows + 1]] = size + order[follows]
    last = np.delete(order, follows)
    staying[slots[last]] = size + last
    return leaving, staying


def _runs(blocks: Blocks, rows: int) -> Iterator[list[pa.RecordBatch]]:
    run, count = [], 0
    for block in blocks:
        run.append(block)
        if (count := count + len(block)) >= rows:
            yield run
            run, count = [], 0
    if run:
        yield run


def _widened(block: pa.RecordBatch) -> pa.RecordBatch:
    """A column of Arrow's plain strings holds no more than 2 GB."""
    wide = [
        it.with_type(pa.large_string()) if it.type == pa.string() else it for it in block.schema
    ]
    return block.cast(pa.schema(wide)) if pa.string() in block.schema.types else block


def _in_blocks(rows: pa.RecordBatch, indices: NDArray[Any], schema: pa.Schema) -> Blocks:
    step = max(1, _BYTES_AT_ONCE * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(indices), step):
        block = _take(rows, indices[start : start + step])
        yield block if block.schema == schema else block.cast(schema)


def _take(rows: pa.RecordBatch, indices: NDArray[Any]) -> pa.RecordBatch:
    """Arrow would take a vector one number at a time."""
    columns, places = [], pa.array(indices)
    for cells in rows.columns:
        is_vector = pa.types.is_fixed_size_list(cells.type) and not cells.values.null_count
        if is_vector and (vectors := numbers_of(cells)) is not None and vectors.ndim == 2:
            numbers = pa.array(vectors.take(indices, axis=0).ravel())
            columns.append(pa.FixedSizeListArray.from_arrays(numbers, type=cells.type))
        else:
            columns.append(cells.take(places))
    return pa.record_batch(columns, schema=rows.schema)
