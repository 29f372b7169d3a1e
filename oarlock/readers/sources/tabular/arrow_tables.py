"""Tables whose columns have their types already: frames, Arrow tables and Parquet files."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.dates import TIMESTAMP
from oarlock.base.errors import DataError, FileFormatError
from oarlock.base.files import file_errors
from oarlock.readers.sources.tabular.file_table import FileTable
from oarlock.readers.sources.tabular.table import Table
from oarlock.readers.sources.tabular.text_columns import (
    bytes_and_offsets,
    without_empty,
    without_nan,
)

BLOCK_CELLS = 1 << 19
_MOST_ROWS = 1 << 14


class FrameTable(Table):
    """A pandas or Polars frame, or an Arrow table. A pandas index is no column."""

    error_type = DataError

    def __init__(self, frame: Any, day_first: bool | None = None) -> None:
        is_arrow = isinstance(frame, pa.Table | pa.RecordBatch)
        super().__init__("the table" if is_arrow else "the DataFrame", day_first)
        if hasattr(frame, "iloc"):
            arrays = [_from_pandas(column) for _, column in frame.items()]
            self._table = pa.table(arrays, names=list(map(str, frame.columns)))
        else:
            self._table = pa.table(frame) if is_arrow else frame.to_arrow()
            self._table = self._table.select(_without_index(self._table.schema))

    @property
    def names(self) -> list[str]:
        return list(self._table.column_names)

    @property
    def num_rows(self) -> int:
        return len(self._table)

    def fingerprint(self) -> str:
        return self._once("checksum", self._checksum)

    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        for batch in self._table.select(indices)[start:].to_batches(_block_rows(len(indices))):
            if len(batch):
                yield _plain(batch, self)

    def stored_type(self, at: int) -> pa.DataType:
        return _plain_type(self._table.field(at).type)

    def is_categorical(self, at: int) -> bool:
        return bool(pa.types.is_dictionary(self._table.field(at).type))

    def _checksum(self) -> str:
        """Of the values alone, however they lie in memory."""
        sums = [zlib.crc32(repr(self.names).encode())]
        for at in range(len(self.names)):
            parts = [0, 0, 0]
            for batch in self.stored([at]):
                parts = list(map(zlib.crc32, _contents(batch.column(0)), parts))
            sums += parts
        return f"{self.num_rows} rows {zlib.crc32(repr(sums).encode()):08x}"


class ParquetTable(FileTable):
    """A Parquet file, of which only the columns and the row groups that are needed are read."""

    @property
    def names(self) -> list[str]:
        return list(self._schema.names)

    @property
    def num_rows(self) -> int:
        return sum(self._outline()[1])

    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        known, size = self.names, _block_rows(len(indices))
        names = [known[at] for at in indices]
        with _opened(self.file) as parquet:
            for group, rows in enumerate(self._outline()[1]):
                if start >= rows:
                    start -= rows
                    continue
                for batch in parquet.iter_batches(size, [group], names, use_threads=False):
                    if start < len(batch):
                        yield _plain(batch[start:].select(names), self)
                    start = max(0, start - len(batch))

    def stored_type(self, at: int) -> pa.DataType:
        return _plain_type(self._schema.field(at).type)

    @property
    def _schema(self) -> pa.Schema:
        return self._outline()[0]

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        """The schema, and the number of rows in each group."""

        def read() -> tuple[pa.Schema, list[int]]:
            with _opened(self.file) as parquet:
                schema, groups = parquet.schema_arrow, range(parquet.num_row_groups)
                rows = [parquet.metadata.row_group(at).num_rows for at in groups]
            return pa.schema(map(schema.field, _without_index(schema))), rows

        return self._once("outline", read)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with file_errors("read", file), pa.OSFile(str(file)) as stream:
        try:
            yield ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise FileFormatError(
                f"{file} is no Parquet file, or is cut short or damaged ({str(error).strip()})"
            ) from error


def _block_rows(columns: int) -> int:
    return min(_MOST_ROWS, max(256, BLOCK_CELLS // max(1, columns)))


def _without_index(schema: pa.Schema) -> list[int]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [at for at, name in enumerate(schema.names) if name not in index]


def _from_pandas(column: Any) -> Any:
    def in_lists() -> list[Any]:
        """Arrow takes no sparse column, and no cell that is an array of several axes."""
        return [each.tolist() if hasattr(each, "tolist") else each for each in column]

    for values in (lambda: column, in_lists):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            array = pa.array(values(), from_pandas=True)
            kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(kind, pa.BaseExtensionType):
                return array
    # Words among numbers make a column of text, as they do in a file. So do periods and intervals.
    return pa.array(list(map(str, column)), pa.string(), mask=np.asarray(column.isna()))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """The one type that stands for all of its family."""
    types = pa.types
    if types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if types.is_integer(kind):
        return pa.int64()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_decimal(kind) or types.is_duration(kind):
        return pa.float64()
    if types.is_timestamp(kind) or types.is_date(kind):
        return TIMESTAMP
    is_text = types.is_large_string(kind) or types.is_string_view(kind) or types.is_time(kind)
    return pa.string() if is_text else kind


def _plain(batch: pa.RecordBatch, table: Table) -> pa.RecordBatch:
    """In those types, with null for NaN and for an empty string. Durations are in seconds."""
    arrays = []
    for name, cells in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary.cast(_plain_type(cells.type)).take(cells.indices)
        if pa.types.is_duration(cells.type):
            cells = pa.array(np.asarray(cells) / np.timedelta64(1, "s"))
        if cells.type == pa.uint64() and (pc.max(cells).as_py() or 0) >= 2**63:
            raise table.error_type(
                f"Column {name!r} of {table.name} has numbers beyond the range of int64. Make it "
                f"text or float, or pass drop=[{name!r}]."
            )
        if pa.types.is_time(cells.type):
            # As Python and a CSV file write it.
            cells = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+$", "")
        if cells.type != (kind := _plain_type(cells.type)):
            cells = cells.cast(kind, safe=False)
        if pa.types.is_floating(kind):
            cells = without_nan(cells)
        elif kind == pa.string():
            cells = without_empty(cells)
        arrays.append(cells)
    return pa.record_batch(arrays, names=batch.schema.names) if arrays else batch


def _contents(cells: pa.Array) -> list[Any]:
    """Three runs of bytes, each of which goes on where that of the batch before ended."""
    gaps, values = np.asarray(cells.is_null()), cells.drop_null()
    if values.type == pa.string():
        data, offsets = bytes_and_offsets(values)
        return [gaps, np.diff(offsets), data[offsets[0] : offsets[-1]]]
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        return [gaps, np.asarray(pc.list_value_length(values)), _contents(values.flatten())[2]]
    if pa.types.is_fixed_size_list(values.type):
        return [gaps, b"", _contents(values.flatten())[2]]
    if pa.types.is_primitive(values.type):
        return [gaps, b"", np.asarray(values).tobytes()]
    return [gaps, b"", "".join(map(ascii, values.to_pylist())).encode()]
