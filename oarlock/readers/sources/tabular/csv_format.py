"""The rows of a CSV file, as dicts of typed values."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from oarlock.base.checks import describe, flag, one_of, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.readers.protocol import Reader, reading
from oarlock.readers.sources.lines import text_file
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.cells import (
    BadCell,
    NotANumber,
    Numerals,
    is_blank,
    is_padded,
    may_be_identifier,
    readings,
)
from oarlock.readers.sources.tabular.columns import (
    FLOAT32_LIMIT,
    Columns,
    Gather,
    Missing,
    Names,
    Sample,
    Types,
    fraction_error,
    in_float32,
    name_list,
)
from oarlock.readers.sources.tabular.csv_layout import Layout, Row, Table

Convert = Callable[[str], Any]


def csv(
    path: PathLike,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
    names: Names | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    skip_footer: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quote: str | None = '"',
    encoding: str | None = None,
) -> Reader[Sample]:
    """A dict for each row of a CSV file, gzipped or not. Each column is int, float or str.

    `gather={"x": ["a", "b"]}` makes a vector of those columns, and `{"x": ...}` of all that are
    not in `keep` or `drop`. Its `dtype` is "float32" or "float64". `types` gives a column int,
    float, str or a list of class names, and `missing` is the number for an empty cell. The other
    options settle what is otherwise found out from the start of the file.
    """
    file = existing_file(path)
    lines = text_file(file, encoding)
    columns = Columns(gather, keep, drop, types, missing, dtype)
    layout = Layout(
        _character("delimiter", delimiter),
        _character("quote", quote),
        None if header is None else flag("header", header),
        None if names is None else name_list("names", names, least=1),
        None if skip_lines is None else whole_number("skip_lines", skip_lines, least=0),
        None if skip_footer is None else whole_number("skip_footer", skip_footer, least=0),
    )
    if type(header) is int:
        raise ArgumentError(
            f"header must be True or False, got {header}. skip_lines= says where it is."
        )
    if layout.header is False and names is None:
        raise ArgumentError("header=False needs names=[...], with a name for each column.")
    if quote is not None and (quote == delimiter or quote in " \t;|,"):
        raise ArgumentError(f"quote cannot be {quote!r}, which separates cells.")
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))

    def samples() -> Iterator[Sample]:
        with reading(lines) as text:
            table = Table(file, text, layout)
            yield from map(_Converter(table, columns, decimal).sample, table.rows())

    return samples


def _character(option: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and len(value) == 1 and value not in "\r\n"):
        return value
    raise ArgumentError(f"{option} must be one character, got {describe(value)}.")


class _Converter:
    """Decides each column's type from a table's first rows, and holds every row to it."""

    def __init__(self, table: Table, columns: Columns, decimal: str | None) -> None:
        self._table, self._columns = table, columns
        plan = columns.plan(table.names, table.file)
        used = {*plan.fields, *plan.gathered}
        index = self._index_of_names(used)
        self._seen = {
            name: Counter(row.cells[at].strip() for row in table.first)
            for name, at in index.items()
            if name in used
        }
        self._gathered = set(plan.gathered)
        numeric = [name for name in self._seen if self._holds_numbers(name, decimal)]
        # Commas between cells speak for a decimal point, unless the user has named the mark.
        expects_point = table.delimiter == "," and decimal is None
        self._numerals = Numerals(decimal or self._decimal_mark(numeric), expects_point)
        self._fields = [
            (name, index[name], self._field(name, name in numeric)) for name in plan.fields
        ]
        self._vectors = [
            (
                field,
                [index[name] for name in names],
                [partial(self._component, name) for name in names],
                not any(
                    name in columns.classes or columns.types.get(name) is int for name in names
                ),
            )
            for field, names in plan.vectors.items()
        ]
        watched = columns.takes_the_rest and "" not in columns.drop and "" not in used
        self._unnamed = [at for at, name in enumerate(table.names) if watched and not name]

    def sample(self, row: Row) -> Sample:
        cells = row.cells
        sample: Sample = {}
        at = 0
        convert: Convert
        try:
            for at in self._unnamed:
                if cells[at].strip():
                    raise BadCell(
                        "this column has values but no name. Pass drop=[''] to leave it out, or "
                        "name all columns with names=[...] and header=True."
                    )
            for field, indices, converters, only_numbers in self._vectors:
                picked = [cells[index] for index in indices]
                values = self._numerals.plain(picked) if only_numbers else None
                if values is None or max(map(abs, values)) >= FLOAT32_LIMIT:
                    values = []
                    for at, convert in zip(indices, converters, strict=True):
                        values.append(convert(cells[at].strip()))
                sample[field] = self._columns.vector(values)
            for name, at, convert in self._fields:
                sample[name] = convert(cells[at].strip())
        except BadCell as fault:
            raise self._table.error(row, at, fault) from None
        return sample

    def _index_of_names(self, used: set[str]) -> dict[str, int]:
        index: dict[str, int] = {}
        for at, name in enumerate(self._table.names):
            if index.setdefault(name, at) != at and name in used:
                raise self._table.error(
                    Row(self._table.header_line, []),
                    at,
                    f"column {index[name] + 1} has the same name. Rename one, or name all columns "
                    "with names=[...] and header=True.",
                )
        return index

    def _holds_numbers(self, name: str, decimal: str | None) -> bool:
        columns = self._columns
        if name in columns.classes or columns.types.get(name) is str:
            return False
        if name in columns.types or name in columns.fills or name in self._gathered:
            return True
        numbers = texts = 0
        for cell, times in self._seen[name].items():
            if is_padded(cell):
                return False
            if not is_blank(cell) and not may_be_identifier(cell):
                found = readings(cell)
                if decimal in found if decimal else found:
                    numbers += times
                else:
                    texts += times
        return numbers >= max(texts, 1)

    def _decimal_mark(self, numeric: list[str]) -> str | None:
        """The mark of the first number that can be read in only one way."""
        for name in numeric:
            for cell in self._seen[name]:
                if len(found := readings(cell)) == 1:
                    return next(iter(found))
        return None

    def _field(self, name: str, numeric: bool) -> Convert:
        columns = self._columns
        if name in columns.classes:
            return partial(columns.class_id, name)
        if numeric:
            kind = columns.types.get(name) or columns.number_type(name, self._all_whole(name))
            return partial(self._number, name, kind)
        if name not in columns.types and all(map(is_blank, self._seen[name])):
            return _text_so_far(name)
        return str

    def _all_whole(self, name: str) -> bool:
        mark = self._numerals.decimal or "."
        spellings = (readings(cell).get(mark, "0") for cell in self._seen[name])
        return all(spelling.lstrip("+-").isdigit() for spelling in spellings)

    def _number(self, name: str, kind: type, cell: str) -> Any:
        columns = self._columns
        try:
            value = self._numerals.whole(cell) if kind is int else self._numerals.real(cell)
        except NotANumber:
            found = describe(cell) if cell else "an empty cell"
            if is_blank(cell):
                return columns.filled(name, kind, found)
            way_out = (
                f"leave the column out of the vector, as with drop=[{name!r}]"
                if name in self._gathered
                else f"pass types={{{name!r}: str}} if the column is text"
            )
            raise BadCell(
                f"found {found} where a number is needed. Correct it, or {way_out}."
            ) from None
        if value is None:
            raise fraction_error(name, cell)
        if is_padded(cell) and name not in columns.types and name not in self._gathered:
            raise BadCell(
                f"{describe(cell)} would lose its leading zeros in a column of numbers. Pass "
                f"types={{{name!r}: str}} to keep them, or {kind.__name__} for numbers."
            )
        return value

    def _component(self, name: str, cell: str) -> float:
        if name in self._columns.classes:
            return self._columns.class_id(name, cell)
        return in_float32(self._number(name, self._columns.types.get(name, float), cell))


def _text_so_far(name: str) -> Convert:
    """For a column that starts empty, and so has been text: its first value must be text too."""
    settled = False

    def convert(cell: str) -> str:
        nonlocal settled
        if not settled and not is_blank(cell):
            if readings(cell) and not is_padded(cell):
                raise BadCell(
                    f"found the number {describe(cell)} in a column that was empty until here, "
                    f"and so was read as text. Pass missing={{{name!r}: 0}} with the number for "
                    f"its empty cells, or types={{{name!r}: str}}."
                )
            settled = True
        return cell

    return convert
