"""From a table's columns to the fields of samples, a block at a time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.base.cells import BadCell, CommaNumber, NumberOrWord
from oarlock.base.checks import describe
from oarlock.base.dates import TIMESTAMP
from oarlock.base.errors import choices
from oarlock.base.names import find_name
from oarlock.readers.blocks import JSON_TEXT, BlockReader, Blocks, Origin, TableRow, Wanted
from oarlock.readers.sources.tabular.columns import Columns
from oarlock.readers.sources.tabular.csv_table import CsvTable, empty_rows
from oarlock.readers.sources.tabular.json_table import JsonTable
from oarlock.readers.sources.tabular.parallel import in_parallel, numbered
from oarlock.readers.sources.tabular.table import ARROW_TYPES, Table
from oarlock.readers.sources.tabular.text_columns import first_true, refuse

_INT, _FLOAT, _TEXT = pa.int64(), pa.float64(), pa.string()


def table_reader(table: Table, columns: Columns, *, strict: bool) -> BlockReader:
    """The reader of a table's samples.

    Args:
        strict: As `readers.csv` has it: a missing number must be filled, a missing text is "",
            and dates stay text. Otherwise they are NaN, None and datetimes.
    """

    def blocks(first: int, wanted: Wanted) -> Blocks:
        in_doubt = (NumberOrWord, CommaNumber)
        heeded = {name: it for name, it in wanted.items() if not strict or it in in_doubt}
        yield from _Reading(table, columns, strict, table.types_for(heeded)).blocks(first)

    def explain(field: str) -> str:
        if not table.has(field) or (found := table.stray(field)) is None:
            return ""
        where = table.where(found[0], field)
        return f" Column {field!r} is text because of {describe(found[1])} in {where}."

    origin = Origin(dict if strict or columns.gather else TableRow, explain)
    return BlockReader(lambda first: partial(blocks, first), origin, table.fingerprint, seeks=True)


class _Reading:
    """One pass. Columns go by their positions in the table."""

    def __init__(self, table: Table, columns: Columns, strict: bool, wanted: Wanted) -> None:
        self._table, self._strict, self._dtype = table, strict, columns.dtype
        self._names = names = table.names
        plan = columns.plan(names, table.name)
        self._fields = {key: table.index(name) for key, name in plan.fields.items()}
        self._vectors = {key: list(map(table.index, each)) for key, each in plan.vectors.items()}
        gathered = {at for indices in self._vectors.values() for at in indices}
        used = sorted({*self._fields.values(), *gathered})
        self._classes = {at: plan.classes[names[at]] for at in used if names[at] in plan.classes}
        fills = {at: plan.fills.get(names[at], columns.fill) for at in used}
        self._fills = {at: fill for at, fill in fills.items() if fill is not None}

        types = {find_name(name, names): kind for name, kind in wanted.items()} | plan.types
        given = {at: ARROW_TYPES[types[names[at]]] for at in used if names[at] in types}
        given |= dict.fromkeys(self._classes, _TEXT)
        numeric = {at for at in used if at in gathered or names[at] in plan.fills} - {*given}
        unread = dict.fromkeys(set(range(len(names))) - {*used}, _TEXT)
        self._notation = table.notation(unread | dict.fromkeys(numeric, _FLOAT) | given)
        self._kinds = {
            at: given[at] if at in given else self._kind(at, at in numeric, at in gathered)
            for at in used
        }
        self._as_json = [
            at
            for at in used
            if isinstance(table, JsonTable) and table.is_nested(at)
            if not (at in given or at in numeric or self._kinds[at] == pa.list_(_INT))
        ]
        self._kinds |= dict.fromkeys(self._as_json, _TEXT)
        self._lengths: dict[int, int] = {}

        self._unnamed: list[int] = []
        self._skips_empty_rows = False
        if isinstance(table, CsvTable):
            if columns.takes_the_rest and "" not in columns.drop:
                unnamed = (at for at in unread if not names[at])
                self._unnamed = [at for at in unnamed if at or not table.has_index]
            numbers = (at for at in used if self._kinds[at] in (_INT, _FLOAT))
            is_filled = bool(self._fills) and all(at in self._fills for at in numbers)
            is_sample = not self._classes and (is_filled or not strict)
            self._skips_empty_rows = table.has_empty_rows and not is_sample

    def blocks(self, first: int) -> Iterator[pa.RecordBatch]:
        """The samples from number `first` on."""
        table, skips = self._table, self._skips_empty_rows
        indices = range(len(self._names)) if skips else [*self._kinds, *self._unnamed]
        row, first = (0, first) if skips else (first, 0)
        if isinstance(table, JsonTable):
            batches = table.with_json(indices, row, self._as_json)
        else:
            # A gap that is refused is shown as it is written.
            kinds = {
                at: kind
                for at, kind in self._kinds.items()
                if at in self._fills or not (self._strict and table.has_gaps(at))
            }
            batches = table.parsed(indices, row, kinds, self._notation)

        def block_of(part: tuple[int, pa.RecordBatch]) -> pa.RecordBatch:
            at, batch = part
            skipped = empty_rows(batch.columns) if skips else np.zeros(len(batch), bool)
            block = self._block(dict(zip(indices, batch.columns, strict=True)), at, skipped)
            return block.filter(~skipped) if skips else block

        # Only text takes long enough to be worth a thread.
        parts, is_text = numbered(batches, row), isinstance(table, CsvTable)
        for block in in_parallel(block_of, parts) if is_text else map(block_of, parts):
            if first < len(block):
                yield block[first:]
            first = max(0, first - len(block))

    def _kind(self, at: int, numeric: bool, gathered: bool) -> pa.DataType:
        """The type of a column that the user gave none."""
        table = self._table
        kind, fill = table.type_at(at, self._notation), self._fills.get(at)
        if pa.types.is_nested(kind) or pa.types.is_floating(kind):
            return kind
        if gathered:
            return _FLOAT
        if kind == _INT or numeric:
            if fill is not None:
                is_whole = kind in (_INT, pa.bool_(), pa.null()) and fill.is_integer()
                return _INT if is_whole else _FLOAT
            return _FLOAT if not self._strict and table.has_gaps(at) else _INT
        if self._strict and (kind in (TIMESTAMP, pa.null()) or table.stored_type(at) == _TEXT):
            return _TEXT
        if not self._strict and kind in (pa.bool_(), pa.null()) and table.has_gaps(at):
            return _FLOAT if kind == pa.null() or fill is not None else kind
        return kind

    def _block(self, cells: dict[int, pa.Array], row: int, skipped: NDArray[Any]) -> pa.RecordBatch:
        """`cells` start at that `row` of the table. `skipped` rows need no values."""
        at = 0
        try:
            for at in self._unnamed:
                if (found := first_true(cells[at].is_valid())) is not None:
                    raise BadCell(
                        "this column has values but no name. Pass drop=[''] to leave it out, or "
                        "name all columns with names=[...] and header=True.",
                        found,
                    )
            values = {}
            for at, kind in self._kinds.items():
                is_list = pa.types.is_nested(cells[at].type) and kind in (_INT, _FLOAT)
                kind = cells[at].type if is_list else kind
                typed = self._table.converted(cells[at], at, kind, self._notation, row)
                values[at] = self._completed(typed, cells[at], at, skipped)
            arrays = {}
            for key, indices in self._vectors.items():
                parts = []
                for at in indices:
                    parts.append(self._components(values[at], at))
                vectors = np.concatenate(parts).T.ravel()
                width = len(vectors) // len(skipped)
                arrays[key] = pa.FixedSizeListArray.from_arrays(vectors, width)
        except BadCell as fault:
            raise self._table.error(row + fault.row, at, fault) from None
        fields = [pa.field(key, array.type) for key, array in arrays.items()]
        for key, at in self._fields.items():
            arrays[key], is_json = values[at], at in self._as_json
            fields.append(pa.field(key, values[at].type, metadata=JSON_TEXT if is_json else None))
        return pa.record_batch(list(arrays.values()), schema=pa.schema(fields))

    def _completed(self, typed: pa.Array, cells: pa.Array, at: int, skipped: Any) -> pa.Array:
        """With ids for class names, and with the missing values filled in or refused."""
        if at in self._classes:
            return self._ids(typed.fill_null(""), at, skipped)
        is_number = typed.type == _INT or pa.types.is_floating(typed.type)
        if self._strict and is_number and cells.type == _FLOAT:
            refuse(cells, pc.is_inf(cells), "{}, which is infinite")
        if not typed.null_count:
            return typed
        fill = self._fills.get(at) if is_number else None
        if fill is not None and (typed.type != _INT or fill.is_integer()):
            return typed.fill_null(int(fill) if typed.type == _INT else fill)
        if not self._strict and typed.type != _INT:
            return typed
        if typed.type == _TEXT and at not in self._as_json:
            return typed.fill_null("")
        if (row := first_true(np.asarray(typed.is_null()) & ~skipped)) is None:
            return typed.fill_null(pa.scalar(0).cast(typed.type))
        nothing = "an empty cell" if isinstance(self._table, CsvTable) else "no value"
        found, name = describe(cell) if (cell := cells[row].as_py()) else nothing, self._names[at]
        reason = f"found {found}. Fill it in, or pass drop=[{name!r}]."
        if fill is not None:
            reason = f"found {found}, and missing={fill} does not fit the type int."
        elif is_number:
            reason = (
                f"found {found} where a number is needed. Fill it in, or pass "
                f"missing={{{name!r}: 0}} with the number to use."
            )
        raise BadCell(reason, row)

    def _ids(self, labels: pa.Array, at: int, skipped: Any) -> pa.Array:
        classes = pa.array(self._classes[at], _TEXT)
        if (ids := pc.index_in(labels, classes)).null_count:
            ids = pc.coalesce(ids, pc.index_in(pc.utf8_trim_whitespace(labels), classes))
        if (row := first_true(np.asarray(ids.is_null()) & ~skipped)) is not None:
            label = labels[row].as_py()
            raise BadCell(
                f"{describe(label)} is not one of the classes in types[{self._names[at]!r}]. "
                f"{choices(label, self._classes[at])}",
                row,
            )
        return ids.fill_null(0).cast(_INT)

    def _components(self, values: pa.Array, at: int) -> NDArray[Any]:
        """A column's part of a vector, as [numbers, samples]."""
        numbers = self._unrolled(values, at) if pa.types.is_nested(values.type) else values
        exact = np.asarray(numbers).reshape(len(values), -1)
        with np.errstate(over="ignore"):
            rounded = exact.astype(self._dtype, copy=False)
            too_large = np.isinf(rounded.astype(np.float32, copy=False))
        if too_large.any():
            raise BadCell(
                f"{describe(exact[too_large][0].item())} is too large for float32. Rescale the "
                "column.",
                int(too_large.any(axis=1).argmax()),
            )
        return rounded.T

    def _unrolled(self, lists: pa.Array, at: int) -> pa.Array:
        """The numbers of lists that have one length."""
        item = getattr(lists.type, "value_type", _TEXT)
        if not (pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_()):
            refuse(lists, np.ones(1, bool), "{} where a number is needed")
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        needed = self._lengths.setdefault(at, int(lengths[0]))
        if (row := first_true(lengths != needed)) is not None:
            raise BadCell(
                f"found {lengths[row]} values, but the first row has {needed}. A vector has one "
                "length; name a sequence in keep= instead.",
                row,
            )
        numbers = lists.flatten().cast(_FLOAT, safe=False)
        gaps = numbers.is_null(nan_is_null=True)
        if self._strict and at not in self._fills:
            rows = np.asarray(gaps).reshape(len(lists), needed).any(axis=1)
            refuse(lists, rows, "{}, which lacks a number", "pass missing=")
        return pc.if_else(gaps, self._fills.get(at, math.nan), numbers)
