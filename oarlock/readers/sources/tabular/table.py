"""Any table as a stream of Arrow record batches, with one schema for the whole of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.cells import POINT_CURRENCY, BadCell, CommaNumber, NumberOrWord, unit_pattern
from oarlock.base.dates import (
    TIMESTAMP,
    DayFirst,
    MonthFirst,
    date_forms,
    fitting_forms,
    is_day_first,
    plain_dates,
    read_dates,
)
from oarlock.base.errors import (
    ArgumentError,
    FileFormatError,
    OarlockError,
    UnknownNameError,
    choices,
)
from oarlock.base.names import find_name
from oarlock.readers.foreign import is_frame
from oarlock.readers.sources.tabular.parallel import in_parallel, numbered
from oarlock.readers.sources.tabular.text_columns import (
    Notation,
    first_true,
    is_word,
    read_numbers,
    read_truths,
    refuse,
    without_blanks,
    without_unit,
)

__all__ = ["ARROW_TYPES", "Forced", "Kinds", "Table", "find_name", "is_frame"]

T = TypeVar("T")
Forced: TypeAlias = Mapping[str, type]
Kinds: TypeAlias = Mapping[int, pa.DataType]

ARROW_TYPES: dict[type, pa.DataType] = {
    str: pa.string(),
    float: pa.float64(),
    int: pa.int64(),
    bool: pa.bool_(),
    datetime: TIMESTAMP,
}


class Table(ABC):
    """A table that can be read any number of times. An empty cell is null.

    Attributes:
        name: What messages call it.
        day_first: Whether 01/02/2024 is in February. None leaves it to the column's other dates.
        has_notation: Whether it shows its decimal mark, as a table of text alone does.
    """

    error_type: type[OarlockError] = FileFormatError
    has_notation = False

    def __init__(self, name: str, day_first: bool | None) -> None:
        self.name, self.day_first = name, day_first
        self._known: dict[object, Any] = {}

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns' names. A column that has none is called ""."""

    @property
    @abstractmethod
    def num_rows(self) -> int:
        """The number of rows."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A string that changes when the data does."""

    @abstractmethod
    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        """These columns from row `start` on, as the source has them: text stays text."""

    @abstractmethod
    def stored_type(self, at: int) -> pa.DataType:
        """The type that `stored` gives the column in that position."""

    def parsed(
        self, indices: Sequence[int], start: int, kinds: Kinds, notation: Notation
    ) -> Iterator[pa.RecordBatch]:
        """As `stored`, but any batch may have columns in their `kinds` already, as `converted`."""
        return self.stored(indices, start)

    def keep(self, size: int) -> None:  # noqa: B027
        """Let the reading that finds the types keep `size` bytes for later ones. 0 frees them."""

    @property
    def schema(self) -> pa.Schema:
        """Each column's name and type, which all its values decide."""
        notation = self.notation({})
        return pa.schema((name, self.type_at(at, notation)) for at, name in enumerate(self.names))

    def has(self, name: str) -> bool:
        """Whether there is such a column, in any letter case."""
        return find_name(name, self.names) is not None

    def find(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        if (found := find_name(name, self.names)) is None:
            raise UnknownNameError(
                f"{self.name} has no column {name!r}. {choices(name, filter(None, self.names))}"
            )
        return found

    def index(self, name: str) -> int:
        """The position of the one column of this name."""
        names, name = self.names, self.find(name)
        at = names.index(name)
        if name in names[at + 1 :]:
            raise self._repeated(at, names.index(name, at + 1))
        return at

    def batches(
        self, columns: Sequence[str] | None = None, *, types: Forced | None = None, start: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """The rows from `start` on, with `columns` under the names given here.

        `types` gives columns str, float, int, bool or datetime in place of their own types.
        """
        forced = {self.index(name): _arrow_type(name, kind) for name, kind in (types or {}).items()}
        names = self.names if columns is None else list(columns)
        indices = list(range(len(names)) if columns is None else map(self.index, columns))
        notation = self.notation(forced)
        kinds = [forced[at] if at in forced else self.type_at(at, notation) for at in indices]

        def typed(part: tuple[int, pa.RecordBatch]) -> pa.RecordBatch:
            first, batch = part
            arrays = [
                self.converted(cells, at, kind, notation, first)
                for cells, at, kind in zip(batch.columns, indices, kinds, strict=True)
            ]
            return pa.record_batch(arrays, names=names) if arrays else batch

        parsed = self.parsed(indices, start, dict(zip(indices, kinds, strict=True)), notation)
        yield from in_parallel(typed, numbered(parsed, start))

    def read(
        self, columns: Sequence[str] | None = None, *, types: Forced | None = None
    ) -> pa.Table:
        """All of `batches` at once."""
        return pa.Table.from_batches(list(self.batches(columns, types=types)))

    def where(self, row: int, column: str | None = None) -> str:
        """The place of a row, counted from 0, or of its cell, for the start of a message."""
        return self.place(row, None if column is None else self.index(column))

    def place(self, row: int, at: int | None) -> str:
        """As `where`, for the column in that position."""
        return f"{self.name}, row {row}" + ("" if at is None else f", column {self.names[at]!r}")

    def error(self, row: int, at: int | None, reason: object) -> OarlockError:
        """An error at a cell."""
        return self.error_type(f"{self.place(row, at)}: {reason}")

    def stray(self, column: str) -> tuple[int, str] | None:
        """The row and text of the first word in a column of text that is mostly numbers."""
        if self.type_at(at := self.index(column), self.notation({})) != pa.string():
            return None
        found, first, words, values = None, 0, 0, 0
        for batch in self.stored([at]):
            mask = is_word(cells := batch.column(0))
            if found is None and (row := first_true(mask)) is not None:
                found = first + row, cells[row].as_py()
            first, words = first + len(cells), words + mask.sum()
            values += len(cells) - without_blanks(cells).null_count
            if 2 * words > values:
                return None
        return found

    def amounts(self) -> list[str]:
        """The columns of text that are all numbers, with the unit that their names state."""
        names, notation = self.names, self.notation({})
        indices = [
            at
            for at, name in enumerate(names)
            if unit_pattern(name) and self.type_at(at, notation) == pa.string()
        ]
        possible, with_unit = set(indices), set()
        for batch in self.stored(indices) if indices else ():
            for at, cells in zip(indices, batch.columns, strict=True):
                if at not in possible or is_word(bare := without_unit(cells, names[at])).any():
                    possible.discard(at)
                elif bare != cells:
                    with_unit.add(at)
            if not possible:
                break
        return [names[at] for at in sorted(possible & with_unit)]

    def is_day_first(self, column: str) -> bool | None:
        """True for a column of dates like 31/12/2024, False for 12/31/2024, and else None."""
        at = self.index(column)
        return is_day_first(self._date_forms(at)) if self.stored_type(at) == pa.string() else None

    def types_for(self, wanted: Mapping[str, type]) -> dict[str, type]:
        """The types in which to read columns for a model, which parses any text that it gets."""
        types: dict[str, type] = {}
        for name, kind in wanted.items():
            if not self.has(name):
                continue
            at = self.index(name)
            if kind is NumberOrWord:
                # Only the table can tell 1.234 from 1234, and it refuses words.
                if self.type_at(at, self.notation({})) == pa.string() and self._may_group(at):
                    types[name] = float
            elif kind is CommaNumber:
                if self.stored_type(at) == pa.string():
                    types[name] = float if self.has_notation else str
            elif kind in (DayFirst, MonthFirst):
                is_open = self.day_first is None and self.stored_type(at) == pa.string()
                agrees = is_open and self.is_day_first(name) in (None, kind is DayFirst)
                is_clear = agrees and len(self._date_forms(at)) == 1
                types[name] = str if is_open and not is_clear else datetime
            else:
                types[name] = kind
        return types

    def _may_group(self, at: int) -> bool:
        """Whether a point in the column in that position may stand between thousands."""
        return False

    def is_categorical(self, at: int) -> bool:
        """Whether the source itself declares the column in that position to hold categories."""
        return False

    def has_gaps(self, at: int) -> bool:
        """Whether any value is missing in the column in that position."""
        batches = self.stored([at])
        return self._once(("gaps", at), lambda: any(each.column(0).null_count for each in batches))

    def notation(self, forced: Mapping[int, pa.DataType]) -> Notation:
        """How numbers are written in text, if the columns in these positions get these types."""
        return Notation(".", ",")

    def type_at(self, at: int, notation: Notation) -> pa.DataType:
        """The type of the column in that position."""
        kind = self.stored_type(at)
        return TIMESTAMP if kind == pa.string() and len(self._date_forms(at)) == 1 else kind

    def converted(
        self, cells: pa.Array, at: int, kind: pa.DataType, notation: Notation, first: int
    ) -> pa.Array:
        """Stored `cells` of the column in position `at`, from row `first` on, in that type."""
        try:
            if cells.type == kind:
                return cells
            if cells.null_count == len(cells):
                return pa.nulls(len(cells), kind)
            if cells.type != pa.string():
                return _from_values(cells, kind)
            if kind == pa.bool_():
                return read_truths(cells)
            if kind == TIMESTAMP:
                return self._dates(cells, at)
            way_out = f"leave the column out, as with drop=[{self.names[at]!r}]"
            with suppress(BadCell):
                return read_numbers(cells, notation, kind, way_out)
            if notation.mark != "," and pc.match_substring_regex(cells, POINT_CURRENCY).true_count:
                notation = Notation(".")
            return read_numbers(without_unit(cells, self.names[at]), notation, kind, way_out)
        except BadCell as fault:
            raise self.error(first + fault.row, at, fault) from None

    def _dates(self, cells: pa.Array, at: int) -> pa.Array:
        forms = self._date_forms(at)
        if len(forms) == 1 and (dates := plain_dates(cells, forms[0])) is not None:
            return dates
        values, known = without_blanks(cells), date_forms(self.day_first)
        if len(forms) > 1:
            way_out = "pass day_first=True or day_first=False"
            refuse(cells, values.is_valid(), "{}, whose day and month can be swapped", way_out)
        if not forms:
            # None fits the whole column. That of its start shows which cell is at fault.
            ranked = partial(sorted, known, key=lambda form: read_dates(values, form).null_count)
            forms = self._once(("likeliest forms", at), ranked)
        dates = read_dates(values, forms[0])
        refuse(cells, pc.and_(dates.is_null(), values.is_valid()), "{} where a date is needed")
        return dates

    def _date_forms(self, at: int) -> list[str]:
        """Those that all values of a column of text fit."""

        def find() -> list[str]:
            forms, values = date_forms(self.day_first), 0
            for batch in self.stored([at]):
                # The first values settle it for most columns.
                for part in batch.column(0)[:8], batch.column(0)[8:]:
                    part = without_blanks(part).drop_null()
                    if not (forms := fitting_forms(part, forms)):
                        return []
                    values += len(part)
            return forms if values else []

        return self._once(("dates", at), find)

    def _once(self, key: object, find: Callable[[], T]) -> T:
        """What `find` gave the first time."""
        if key not in self._known:
            self._known[key] = find()
        found: T = self._known[key]
        return found

    def _repeated(self, first: int, second: int) -> OarlockError:
        return self.error_type(
            f"Columns {first + 1} and {second + 1} of {self.name} are both called "
            f"{self.names[first]!r}. Rename one."
        )


def _arrow_type(name: str, kind: type) -> pa.DataType:
    if kind not in ARROW_TYPES:
        raise ArgumentError(f"types[{name!r}] must be str, float, int, bool or datetime.")
    return ARROW_TYPES[kind]


def _from_values(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Values that have a type of their own, in another."""
    is_number = pa.types.is_floating(cells.type) or cells.type in (pa.int64(), pa.bool_())
    if kind == pa.string() and (is_number or cells.type == TIMESTAMP):
        text = cells.cast(kind)
        return text if is_number else pc.replace_substring_regex(text, r"( 00:00:00)?\.0+$", "")
    if not is_number or kind == TIMESTAMP:
        needed = {pa.string(): "text", pa.bool_(): "true or false", TIMESTAMP: "a date"}
        refuse(cells, cells.is_valid(), f"{{}} where {needed.get(kind, 'a number')} is needed")
    if kind == pa.bool_():
        return read_truths(cells.cast(pa.string()))
    if kind == pa.int64() and pa.types.is_floating(cells.type):
        unfit = pc.or_(pc.not_equal(pc.floor(cells), cells), pc.greater(pc.abs(cells), 2.0**62))
        refuse(cells, unfit, "{} in a column of whole numbers")
    return cells.cast(kind, safe=False)
