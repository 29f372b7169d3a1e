"""A table, in a file or a frame, as the source of a model's samples."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.base.cells import is_blank
from oarlock.base.dates import TIMESTAMP
from oarlock.base.errors import ArgumentError, DataError, FileFormatError, UnknownNameError
from oarlock.base.names import find_names
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.opening import open_table
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.readers.sources.tabular.table import ARROW_TYPES
from oarlock.readers.sources.tabular.text_columns import without_blanks
from oarlock.runs.flags import LAYOUT, Settings, names_in, spelling
from oarlock.runs.statistics import value_counts
from oarlock.topology.inputs.batching import stack_fields
from oarlock.topology.inputs.cell_values import by_distinct_value
from oarlock.topology.inputs.cells import ClassField, DateField, NumberField, TextField, unknown
from oarlock.topology.inputs.column_fields import ColumnField
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.inputs.fields import BATCHES_HINT, Field, Unfit
from oarlock.topology.inputs.vocabularies import text_of
from oarlock.topology.kinds.data import Data

Rows = NDArray[np.bool_]
"""For each row of a source, whether it is meant."""

Block = dict[str, Any]
"""Some rows' values by data layer, each as a NumPy array or an Arrow array."""

_HELD_BYTES = 2**29
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# The readers' advice names their Python arguments.
_AS_FLAGS = [
    (rf", or pass types=\{{{_QUOTED}: \w+\}}[^.]*", ""),
    (r", give the type with types=,|, or give the column the type str with types=", ""),
    (r" and give text columns the type str with types=", ""),
    (rf"drop=\[({_QUOTED})\]", r"--drop \1"),
    (r"names=\[\.\.\.\]", "--names A,B,..."),
    (r"day_first=True", "--day-first"),
    (r"day_first=False", "--no-day-first"),
    (r"header=True", "--header"),
    (r"quote=None", "--quote ''"),
    (r"\bskip_(lines|footer)\b=?(?=\d)", r"--skip-\1 "),
    (r"\bskip_(lines|footer)\b=?", r"--skip-\1"),
    (r"\b(decimal|delimiter|encoding)=(?=['\"])", r"--\1 "),
    (r"\b(decimal|delimiter|encoding)=", r"--\1"),
]


class TableSource:
    """Named columns, which are read again and again, a batch of Arrow arrays at a time.

    Attributes:
        name: For messages.
        names: Those of the columns that have one.
        count: The number of rows.
        has_decimal_comma: Whether it writes 2,5 for 2.5.
    """

    def __init__(self, source: Any, settings: Settings, *, will_hold: bool = False) -> None:
        """With `will_hold`, what the first reading parses is kept until `hold` is called."""
        if isinstance(source, Path) and not existing_file(source).is_file():
            raise ArgumentError(f"{source} is read more than once, so it must be a plain file.")
        layout = {name: settings[name] for name in LAYOUT if settings.get(name) is not None}
        if "quote" in layout:
            layout["quote"] = layout["quote"] or None
        if "names" in layout:
            layout["names"] = names_in([layout["names"]])
        if layout.get("delimiter") == r"\t":
            layout["delimiter"] = "\t"
        self._held: list[pa.RecordBatch] = []
        self._unseen: dict[str, tuple[int, Any]] = {}
        self._lock = threading.Lock()
        self._missing = settings.get("missing")
        with _in_flags():
            self._table = table = open_table(source, **layout)
            if will_hold:
                table.keep(_HELD_BYTES)
            self.name = str(source) if isinstance(source, Path) else table.name
            self.names = list(filter(None, table.names))
            self._schema, self.count = table.schema, table.num_rows
            self._amounts = dict.fromkeys(table.amounts(), float)
            self.has_decimal_comma = table.notation({}).mark == ","
        if not self.count:
            raise FileFormatError(f"{self.name} has no rows.")

    def type_of(self, column: str) -> pa.DataType:
        """That of the whole column."""
        name = self._table.find(column)
        return pa.float64() if name in self._amounts else self._schema.field(name).type

    def has_codes(self, column: str) -> bool:
        """Whether a frame declares a column of numbers to be categorical."""
        kind = self.type_of(column)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return is_number and self._table.is_categorical(self._table.index(column))

    def width_of(self, column: str) -> int:
        """How many numbers a cell holds, which only for a list is not 1."""
        kind = self.type_of(column)
        if pa.types.is_nested(kind) and not pa.types.is_struct(kind):
            for _, (cells,) in self.read([column]):
                if len(cells := cells.drop_null()[:1]):
                    while hasattr(cells, "values"):
                        cells = cells.flatten()
                    return len(cells)
        return 1

    def day_first(self, columns: Sequence[str]) -> bool | None:
        """Whether those of these columns that are like 31/12/2024 all have the day first."""
        orders = {self._table.is_day_first(each) for each in columns} - {None}
        return orders.pop() if len(orders) == 1 else None

    def stray(self, column: str) -> str | None:
        """Where a column that is mostly numbers has its first word, and that word."""
        found = self._table.stray(column)
        return found and f"{self._table.where(found[0], column)} has {found[1]!r}"

    def read(
        self, columns: Sequence[str], rows: Rows | None = None, types: Any = None
    ) -> Iterator[tuple[NDArray[np.intp], list[pa.Array]]]:
        """The numbers of some of the `rows`, and their cells in each of the `columns`."""
        own, start = list(dict.fromkeys(columns)), 0
        with _in_flags():
            for batch in self._batches(own, types or {}) if own else ():
                numbers, start = np.arange(start, start + len(batch)), start + len(batch)
                if rows is not None and not (chosen := rows[numbers]).all():
                    numbers, batch = numbers[chosen], batch.filter(chosen)
                if len(numbers):
                    yield numbers, [batch.column(own.index(name)) for name in columns]

    def hold(self, columns: Sequence[str]) -> None:
        """Keep these columns in memory from now on, if they fit, to spare reading them again."""
        batches, size = [], 0
        if 8 * self.count * len(columns) <= _HELD_BYTES:
            with _in_flags():
                for batch in self._read(columns, {}):
                    if (size := size + batch.nbytes) > _HELD_BYTES:
                        break
                    batches.append(batch)
                else:
                    self._held = batches
        self._table.keep(0)

    def _batches(self, columns: list[str], types: Mapping[str, type]) -> Iterator[pa.RecordBatch]:
        own = list(map(self._table.find, columns))
        is_held = self._held and set(own) <= set(self._held[0].schema.names)
        if is_held and all(self.type_of(name) == ARROW_TYPES[it] for name, it in types.items()):
            return (batch.select(own) for batch in self._held)
        return self._read(columns, types)

    def _read(self, columns: Sequence[str], types: Mapping[str, type]) -> Iterator[pa.RecordBatch]:
        amounts = {name: float for name in columns if self._table.find(name) in self._amounts}
        return self._table.batches(columns, types={**amounts, **types})

    def cells(self, columns: Sequence[str], rows: Rows | None = None) -> Iterator[list[Any]]:
        """Each row's values in these columns: as they are written, or as the source has them."""
        stored = {name: self._table.stored_type(self._table.index(name)) for name in columns}
        types = {name: str for name, it in stored.items() if it in (pa.string(), TIMESTAMP)}
        for _, arrays in self.read(columns, rows, types):
            yield from map(list, zip(*(each.to_pylist() for each in arrays), strict=True))

    def labelled(self, targets: Sequence[ColumnsConfig]) -> Rows:
        """The rows that have a value in all these columns."""
        # "NA" is an empty cell among numbers, but may be the name of a class.
        types = {
            name: str
            for conf in targets
            for name in conf.columns
            if any(map(is_blank, conf.vocabulary))
            or (conf.kind == "class" and pa.types.is_null(self.type_of(name)))
        }
        found = np.ones(self.count, bool)
        columns = {name: conf.kind for conf in targets for name in conf.columns}
        for numbers, arrays in self.read(list(columns), None, types):
            for kind, each in zip(columns.values(), arrays, strict=True):
                are_amounts = kind == "numbers" and each.type == pa.string()
                found[numbers] &= np.asarray(
                    (without_blanks(each) if are_amounts else each).is_valid()
                )
        return found

    def not_empty(self) -> Rows:
        """The rows that have a value in any column."""
        found = np.zeros(self.count, bool)
        for numbers, arrays in self.read(self.names):
            for each in arrays:
                found[numbers] |= each.is_valid().to_numpy(False)
        return found

    def texts(self, column: str, rows: Rows | None) -> Iterator[pa.Array]:
        """A column's cells, as they are written unless they are numbers."""
        kind = self.type_of(column)
        if pa.types.is_nested(kind):
            raise DataError(f"Column {column!r} of {self.name} holds lists, and not classes.")
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return (
            each for _, (each,) in self.read([column], rows, {} if is_number else {column: str})
        )

    def categories(self, column: str, rows: Rows) -> tuple[Counter[str], pa.DataType]:
        """How often each comes, and their type. `8 GB` stays text, as does 1.10 beside 1.1."""
        counts, kind = value_counts(self.texts(column, rows)), self.type_of(column)
        is_written = self._table.stored_type(self._table.index(column)) == pa.string()
        if is_written and pa.types.is_floating(kind):
            written = value_counts(it for _, (it,) in self.read([column], rows, {column: str}))
            are_more = sum(not is_blank(each) for each in written) > len(counts.keys() - {""})
            has_fractions = any("." in each for each in counts)
            if (are_more and has_fractions) or self._table.find(column) in self._amounts:
                return written, pa.string()
        return counts, kind

    def groups(self, conf: ColumnsConfig, rows: Rows) -> NDArray[np.int32]:
        """For each of the `rows`, a number that it shares with those of its class."""
        seen: dict[str, int] = {}
        return np.concatenate(
            [
                by_distinct_value(
                    each, lambda it: seen.setdefault(text_of(it), len(seen)), np.int32
                )
                for each in self.texts(conf.columns[0], rows)
            ]
        )

    def where(self, row: int) -> str:
        """A row's place, for a message."""
        return self._table.where(row)

    def blocks(
        self, layers: Mapping[str, Data], rows: Rows | None, *, exact: bool = False
    ) -> Iterator[Block]:
        """The layers' checked values. With `exact`, numbers stay float64 and have no offset."""
        fields = {name: field_for(data) for name, data in layers.items()}
        columns = {name: list(data.conf.columns_conf.columns) for name, data in layers.items()}
        types: dict[str, type] = {}
        for name, field in fields.items():
            types |= self._types(field, columns[name])
            if isinstance(field, ClassField):
                # `notes` has the row too, and training leaves rare categories out on purpose.
                field.warns = False
        every = [column for each in columns.values() for column in each]
        for column, own in find_names(every, self._table.names).items():
            if own is None:
                raise UnknownNameError(
                    f"{self.name} has no column {column!r}. The model reads "
                    f"{self._table.find(column)!r} as another column."
                )

        def encoded(part: tuple[NDArray[np.intp], list[pa.Array]]) -> Block:
            numbers, arrays = part
            block, cells = {}, dict(zip(every, arrays, strict=True))
            for name, field in fields.items():
                try:
                    block[name] = self._encoded(field, [cells[it] for it in columns[name]], exact)
                except Unfit as problem:
                    raise self.error(problem, numbers[problem.row], columns[name]) from None
                if layers[name].conf.columns_conf.kind == "category":
                    self._note_unseen(block[name], numbers, columns[name][0], cells)
            return block

        yield from in_parallel(encoded, self.read(every, rows, types))

    def _note_unseen(self, ids: Any, rows: Any, column: str, cells: dict[str, pa.Array]) -> None:
        places = np.flatnonzero((ids < 0) & cells[column].is_valid().to_numpy(False))
        if len(places):
            found = int(rows[places[0]]), cells[column][places[0]].as_py()
            with self._lock:
                self._unseen[column] = min(self._unseen.get(column, found), found)

    def notes(self) -> list[str]:
        """On the first value of each column that `blocks` did not find among its categories."""
        return [
            unknown(self._table.where(row, column), value)
            for column, (row, value) in self._unseen.items()
        ]

    def ready(self, field: Field, held: Any) -> Any:
        """One batch of what `blocks` gave, as the trainer takes it."""
        if isinstance(field, TextField):
            return field.from_ids(held)
        return held if isinstance(held, np.ndarray) else held.to_pylist()

    def _types(self, field: Field, columns: Sequence[str]) -> dict[str, type]:
        """A cell that does not fit is reported by the table, which knows how it was written."""
        if not columns:
            raise DataError(f"The model was trained on images, but {self.name} is a table.")
        if not isinstance(field, ColumnField):
            if pa.types.is_nested(self.type_of(columns[0])):
                return {}
            raise DataError(
                f"The data layer {field.name!r} takes a list, which column {columns[0]!r} of "
                f"{self.name} does not hold. Use a JSON Lines file, or Parquet."
            )
        wanted = dict.fromkeys(columns, field.cell_type) if field.cell_type else {}
        return {
            name: kind
            for name, kind in self._table.types_for(wanted).items()
            if kind not in (float, datetime) or pa.types.is_string(self.type_of(name))
        }

    def _encoded(self, field: Field, arrays: list[pa.Array], exact: bool) -> Any:
        if isinstance(field, NumberField):
            values = field.numbers(arrays)
            if self._missing is not None and not isinstance(field, DateField):
                values[np.isnan(values)] = self._missing
            checked = field.from_numbers(values)
            return values if exact else checked
        if isinstance(field, TextField):
            return field.ids(arrays[0])
        if isinstance(field, ColumnField):
            return field.encode(arrays)
        stack_fields([field], [field.take_all(arrays[0].to_pylist())], short=True)
        return arrays[0]

    def error(self, problem: Unfit, row: int, columns: Sequence[str]) -> DataError:
        """For what a data layer of these columns has found in a row."""
        text = str(problem).removesuffix(BATCHES_HINT)
        advice = " Fill it in, or pass --missing NUMBER." * text.startswith("has an empty cell")
        where = self._table.where(int(row), columns[0] if len(columns) == 1 else None)
        return DataError(f"{where} {text}{advice}")


@contextmanager
def _in_flags() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, FileFormatError) as error:
        message = str(error)
        for pattern, flag in _AS_FLAGS:
            message = re.sub(pattern, flag, message)
        if (option := message.partition(" ")[0]) in LAYOUT:
            message = spelling(option) + message.removeprefix(option)
        if message == str(error):
            raise
        raise type(error)(message) from error
