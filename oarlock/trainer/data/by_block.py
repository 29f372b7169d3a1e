"""Batches of arrays from a table's blocks of columns, with no Python object for a sample."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.errors import DataError
from oarlock.readers.blocks import JSON_TEXT, Blocks, Origin, Wanted, numbers_of, values_of
from oarlock.topology.inputs.column_fields import Cells, ColumnField
from oarlock.topology.inputs.fields import Field, IntegerField, Unfit

_NUMBERS_AT_ONCE = 1 << 20


def wanted_types(fields: Sequence[Field]) -> Wanted:
    """The types in which layers that name their columns read them."""
    typed = [each for each in fields if isinstance(each, ColumnField)]
    return {name: each.cell_type for each in typed if each.cell_type for name in each.columns}


def whole_batches(blocks: Blocks, size: int, width: int) -> Iterator[pa.RecordBatch]:
    """Blocks cut so that none but the last splits a batch of `size` samples of `width` numbers."""
    most = size * max(1, _NUMBERS_AT_ONCE // (size * max(1, width)))
    held: list[pa.RecordBatch] = []
    for block in blocks:
        if held:
            lacking = size - sum(map(len, held))
            held.append(block[:lacking])
            if len(block) < lacking:
                continue
            yield pa.concat_batches(held)
            held, block = [], block[lacking:]
        end = len(block) // size * size
        for start in range(0, end, most):
            yield block[start : min(end, start + most)]
        held = [block[end:]] if end < len(block) else []
    if held:
        yield pa.concat_batches(held)


def columns_of(block: pa.RecordBatch) -> dict[str, Any]:
    """Its Arrow arrays by name. Only values that Arrow cannot hold come as a list."""
    return {
        field.name: values_of(field, cells) if field.metadata == JSON_TEXT else cells
        for field, cells in zip(block.schema, block.columns, strict=True)
    }


def as_vectors(columns: Sequence[Any]) -> Any:
    """Columns of numbers side by side."""
    arrays: list[Any] = [
        numbers_of(each) if isinstance(each, pa.Array) else None for each in columns
    ]
    if any(each is None or each.ndim > 1 for each in arrays):
        raise Unfit("is not made of numbers alone.")
    return np.stack(arrays).T


def taken(field: Field, column: Any) -> Any:
    """What `field.take_all` gives for the samples' own values. It may raise Unfit."""
    if not isinstance(column, pa.Array):
        return field.take_all(column)
    if isinstance(field, ColumnField):
        return field.take_all(Cells([column]))
    numbers = numbers_of(column if field.depth else _with_fixed_length(column))
    if numbers is None:
        return field.take_all(column.to_pylist())
    if isinstance(field, IntegerField) and numbers.ndim == 1:
        is_class = (numbers >= 0) & (numbers < field.classes) & (np.floor(numbers) == numbers)
        return numbers.astype(np.int32) if is_class.all() else field.take_all(numbers)
    return field.take_all(numbers)


def explained(error: DataError, block: pa.RecordBatch, origin: Origin) -> DataError:
    """With the place of any word that has made text of a column of numbers."""
    texts = (field.name for field in block.schema if field.type == pa.string())
    return DataError(f"{error}{next(filter(None, map(origin.explain, texts)), '')}")


def _with_fixed_length(column: pa.Array) -> pa.Array:
    """Lists that all have one length, such as embeddings, in the type that says so."""
    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return column
    lengths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(lengths) > 1 or not lengths[0] or (items := column.flatten()).null_count:
        return column
    return pa.FixedSizeListArray.from_arrays(items, lengths[0])
