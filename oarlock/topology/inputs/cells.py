"""The fields of data layers that read a table's cells: numbers, classes, dates and text.

Each takes one row's Python values, or whole Arrow columns, and gives the same either way.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.base.cells import BLANKS, CommaNumber, NumberOrWord, is_blank, readings, unit_pattern
from oarlock.base.checks import describe
from oarlock.base.dates import DayFirst, MonthFirst, date_forms, fitting_forms, read_dates
from oarlock.base.errors import choices
from oarlock.base.labels import NamedLabel
from oarlock.topology.inputs.column_fields import ColumnField, Row
from oarlock.topology.inputs.fields import ArrayField, IntegerField, Unfit
from oarlock.topology.inputs.vocabularies import (
    EMPTY_SPELLINGS,
    EXACT_IN_FLOAT,
    category_ids,
    meaning_of,
    text_of,
    word_ids,
    words_of,
)
from oarlock.topology.kinds.data import Data

SECONDS_A_DAY = 86_400
THOUSANDS = re.compile(r"(?<=[0-9])\s(?=[0-9]{3}(?![0-9]))")
AMOUNT = re.compile(
    r"-?([$€£¥])\s?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*\s?([^\W\d_]{1,3}|°[CF]?|[%$€£¥])"
)
_MISTYPED_DIGIT = re.compile(r"[0-9][oil]$")
_NO_NUMBER = {each.lower() for each in (*EMPTY_SPELLINGS, "?", "-", "--", ".", "n.a.")}
_WITH_COMMA = re.compile(r"[+-]?[0-9][0-9. ]*,[0-9][0-9.,]*")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def by_distinct_value(column: pa.Array, convert: Callable[[Any], Any], dtype: Any) -> NDArray[Any]:
    """`convert` of each cell, which is called once for each different value."""
    if pa.types.is_nested(column.type):
        raise Unfit(f"holds {column.type}, but its data layer needs single values.")
    if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
        column = column.cast(getattr(column.type, "value_type", pa.string()))
    encoded = column.dictionary_encode(null_encoding="encode")
    places, converted = encoded.indices.to_numpy(), []
    for at, value in enumerate(encoded.dictionary.to_pylist()):
        try:
            converted.append(convert(value))
        except Unfit as problem:
            raise Unfit(str(problem), int((places == at).argmax())) from None
    return np.asarray(np.array(converted, dtype)[places])


def numbers_of(column: pa.Array, words_are_empty: bool = False) -> NDArray[np.float64]:
    """[rows, width], with NaN for an empty cell. Only a column of lists is wider than 1."""
    rows, kind = len(column), column.type
    if hasattr(column, "values") and pa.types.is_nested(kind):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        width, filled = lengths.max(initial=0), column.is_valid().to_numpy(False)
        if (uneven := filled & (lengths != width)).any():
            row = int(uneven.argmax())
            raise Unfit(f"has {lengths[row]} value(s), where other rows have {width}.", row)
        inner = numbers_of(column.flatten())
        numbers = np.full((rows, width * inner.shape[1]), np.nan)
        numbers[filled] = inner.reshape(filled.sum(), numbers.shape[1])
        return numbers
    if not pa.types.is_temporal(kind):
        with suppress(pa.ArrowException):
            return np.array(column.cast(pa.float64(), safe=False).to_numpy(False))[:, None]
    return by_distinct_value(column, lambda it: _number(it, words_are_empty), np.float64)[:, None]


def _number(cell: Any, words_are_empty: bool) -> float:
    if isinstance(cell, timedelta | np.timedelta64):
        return float(np.timedelta64(cell) / np.timedelta64(1, "s"))
    text = text_of(cell).lower()
    if text in ("true", "false"):
        return float(text == "true")
    with suppress(ValueError):
        return float(THOUSANDS.sub("", text))
    found = readings(text)
    if "." in found and "," not in normalize("NFKC", text):
        return float(found["."])
    if words_are_empty and (found or _WITH_COMMA.fullmatch(text)):
        raise Unfit(
            f"has {describe(cell)} among words, so its decimal mark is unclear. Correct those."
        )
    if words_are_empty and AMOUNT.fullmatch(text) and not _MISTYPED_DIGIT.search(text):
        raise Unfit(f"has {describe(cell)} among plain numbers. Leave out its unit.")
    if words_are_empty or text in _NO_NUMBER:
        return math.nan
    raise Unfit(f"has {describe(cell)}, but its data layer needs a number.")


def _without_unit(cell: Any, unit: str | None) -> Any:
    return re.sub(unit, r"\1\2\3", cell) if unit and isinstance(cell, str) else cell


def _with_point(text: str) -> str:
    """A number that may have a decimal comma, as Python would write it. Other text is kept."""
    found = readings(text.strip())
    if "." in normalize("NFKC", text) and len(set(found.values())) > 1:
        raise Unfit(
            f"has {describe(text)}, which is {found[',']} as the training file wrote numbers, and "
            f"{found['.']} as Python does. Give it as a number, not as text."
        )
    return found.get(",", text)


def days_of(column: pa.Array, day_first: bool | None = None) -> NDArray[np.float64]:
    """Since 1970, with NaN for an empty cell."""
    if pa.types.is_string(column.type):
        is_empty = pc.is_in(pc.ascii_lower(column), pa.array(sorted(BLANKS)))
        texts = pc.if_else(is_empty, None, column)
        if len(forms := fitting_forms(texts, date_forms(day_first))) == 1:
            column = read_dates(texts, forms[0])
    if pa.types.is_timestamp(column.type):
        ticks = column.cast(pa.timestamp("us", column.type.tz), safe=False).cast(pa.int64())
        return numbers_of(ticks)[:, 0] / 1e6 / SECONDS_A_DAY
    return by_distinct_value(column, lambda it: _days(it, day_first), np.float64)


def _days(cell: Any, day_first: bool | None) -> float:
    text = text_of(cell)
    if text.lower() in _NO_NUMBER or is_blank(text):
        return math.nan
    if isinstance(cell, str | date | np.datetime64):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
            return (moment - _EPOCH).total_seconds() / SECONDS_A_DAY
    texts = pa.array([text.encode(errors="replace").decode()])
    if len(forms := fitting_forms(texts, date_forms(day_first))) == 1:
        return float(days_of(read_dates(texts, forms[0]))[0])
    if forms:
        raise Unfit(
            f"is {describe(cell)}, whose day and month can be swapped. Write it like '2024-12-31'."
        )
    if day_first is not None and fitting_forms(texts, date_forms(not day_first)):
        order = "day" if day_first else "month"
        raise Unfit(f"is {describe(cell)}, but the model was trained with the {order} first.")
    raise Unfit(f"is {describe(cell)}, but its data layer needs a date, such as '2024-12-31'.")


def waves_of(periods: Sequence[float]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The frequencies and phases with which one sine gives a date's sines and cosines."""
    frequencies = 2 * np.pi / np.array(periods, np.float64)
    return np.tile(frequencies, 2), np.repeat([0, np.pi / 2], len(periods))


def calendar(days: NDArray[np.float64], periods: Sequence[float]) -> NDArray[np.float64]:
    """[rows, 1 + 2 * periods]: the days, and where they are in each period."""
    frequencies, phases = waves_of(periods)
    return np.column_stack([days, np.sin(days[:, None] * frequencies + phases)])


class _CellField(ColumnField):
    def __init__(self, data: Data) -> None:
        self._conf = data.conf.columns_conf
        self._spec, self.columns = data.output, tuple(self._conf.columns)
        self._dtype = np.dtype("int32" if self._spec.classes else data.dtype or "float32")
        self._shape = self._spec.shape if self._spec.classes or data.dtype else (self._spec.size,)

    def take(self, value: Any) -> bytes:
        is_cell = type(value) is Row and len(value) == 1
        return self._batch_of_one(value[0] if is_cell else value).tobytes()

    def stack(self, taken: list[bytes]) -> NDArray[Any]:
        return np.frombuffer(b"".join(taken), self._dtype).reshape(-1, *self._shape)

    def unstack(self, batch: NDArray[Any]) -> list[bytes]:
        return [row.tobytes() for row in batch]

    @abstractmethod
    def _batch_of_one(self, value: Any) -> NDArray[Any]:
        """What `encode` gives, for one row's Python value."""

    def _single(self, cell: Any) -> Any:
        cell = cell[0] if isinstance(cell, list | tuple) and len(cell) == 1 else cell
        if isinstance(cell, list | tuple | dict | set) or getattr(cell, "size", 1) != 1:
            raise Unfit(f"is {describe(cell)}, but its data layer needs a single value.")
        return cell


class NumberField(_CellField):
    """[samples, size] float32, or an array's own dtype. An empty cell is NaN, or is refused."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._array = ArrayField(data.output.shape, data.dtype) if data.dtype else None
        self._offsets = np.zeros(data.output.size)
        self._offsets[: len(self._conf.offsets)] = self._conf.offsets
        takes_text = self._conf.words_are_empty or len(self.columns) != data.output.size
        self.cell_type = NumberOrWord if takes_text else float
        if self._conf.decimal_comma:
            self.cell_type = CommaNumber
        self._units = list(map(unit_pattern, self.columns))

    def _batch_of_one(self, value: Any) -> NDArray[Any]:
        if type(value) is Row and str in map(type, value):
            value = list(map(_without_unit, value, self._units))
        elif len(self._units) == 1:
            value = _without_unit(value, self._units[0])
        values = self._cell(value)
        if len(values) != self._spec.size:
            raise Unfit(f"has {len(values)} value(s), but its data layer needs {self._spec.size}.")
        return self.from_numbers(values[None])

    def _cell(self, cell: Any) -> NDArray[np.float64]:
        if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
            return np.ravel(np.ma.filled(cell.astype(np.float64), np.nan))
        if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
            if set(map(type, cell)) <= {int, float}:
                return np.array(cell, np.float64)
            return np.concatenate([self._cell(each) for each in cell])
        return np.array([self._number(cell)])

    def _number(self, cell: Any) -> float:
        if self._conf.decimal_comma and isinstance(cell, str):
            cell = _with_point(cell)
        return _number(cell, self._conf.words_are_empty)

    def _column(self, cells: pa.Array, unit: str | None) -> NDArray[np.float64]:
        if not pa.types.is_string(cells.type):
            return numbers_of(cells, self._conf.words_are_empty)
        if unit:
            cells = pc.replace_substring_regex(cells, unit, r"\1\2\3")
        if self._conf.decimal_comma:
            return by_distinct_value(cells, self._number, np.float64)[:, None]
        return numbers_of(cells, self._conf.words_are_empty)

    def encode(self, columns: Sequence[pa.Array]) -> NDArray[Any]:
        return self.from_numbers(self.numbers(columns))

    def numbers(self, columns: Sequence[pa.Array]) -> NDArray[np.float64]:
        """The values in full precision, and before the offsets."""
        units = self._units if len(columns) == len(self._units) else [None] * len(columns)
        parts = list(map(self._column, columns, units))
        values, size = np.concatenate([each.T for each in parts]).T, self._spec.size
        if values.shape[1] == size:
            return values
        if np.isnan(values).all():
            return np.full((len(values), size), np.nan)
        raise Unfit(f"has {values.shape[1]} value(s), but its data layer needs {size}.")

    def from_numbers(self, values: NDArray[np.float64]) -> NDArray[Any]:
        """The checked batch, for what `numbers` gave."""
        with np.errstate(over="ignore"):
            rounded = (values - self._offsets if self._conf.offsets else values).astype(
                np.float32, order="C"
            )
        unfit = np.isinf(rounded) if self._conf.takes_empty else ~np.isfinite(rounded)
        if unfit.any():
            row, at = np.argwhere(unfit)[0].tolist()
            column = f" in {self.columns[at]!r}" if len(self.columns) == len(unfit[0]) > 1 else ""
            if np.isnan(values[row, at]):
                raise Unfit(f"has an empty cell{column}, which the model does not fill.", row)
            raise Unfit(f"has {values[row, at]}{column}, which is not finite in float32.", row)
        if self._array is None:
            return rounded
        return np.asarray(self._array.take_all(values.reshape(-1, *self._spec.shape)))


class DateField(NumberField):
    """The values of `calendar`."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._day_first = self._conf.day_first if self._conf.HasField("day_first") else None
        self.cell_type = {None: datetime, True: DayFirst, False: MonthFirst}[self._day_first]

    def _batch_of_one(self, value: Any) -> NDArray[Any]:
        days = np.array([_days(self._single(value), self._day_first)])
        return self.from_numbers(calendar(days, self._conf.periods))

    def numbers(self, columns: Sequence[pa.Array]) -> NDArray[np.float64]:
        return calendar(days_of(columns[0], self._day_first), self._conf.periods)


class ClassField(_CellField):
    """[samples] int32. A value that the vocabulary lacks is -1 for a category, and else refused."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        vocabulary = list(self._conf.vocabulary)
        self._ids = category_ids(self._conf)
        self._own_ids = IntegerField(data.output.classes or 0)
        self._meanings = {meaning_of(each): at for at, each in enumerate(vocabulary)}
        self._has_numerals = not all(isinstance(each, str) for each in self._meanings)
        if self._conf.kind == "category" and self._conf.value_type == "str":
            # Among codes, 1.10 is not 1.1. What a frame makes of each is in `_ids`.
            self._meanings = {it: at for it, at in self._meanings.items() if type(it) is str}
        # A reader makes floats of whole numbers with a gap among them, which would merge long ids.
        is_long = self._conf.value_type == "int" and any(
            abs(int(each)) > EXACT_IN_FLOAT for each in vocabulary
        )
        self.cell_type = str if is_long or (vocabulary and self._conf.value_type == "str") else None

    def _cell(self, cell: Any) -> int:
        cell = self._single(cell)
        cell = cell.class_name if isinstance(cell, NamedLabel) else cell
        if self._conf.decimal_comma and isinstance(cell, str):
            cell = _with_point(cell)
        elif self._conf.value_type in ("int", "float") and isinstance(cell, str):
            cell = readings(cell.strip()).get(".", cell)
        text = text_of(cell)
        found = self._ids.get(text, self._meanings.get(meaning_of(text)))
        if found is not None:
            return found
        is_id = isinstance(cell, int | np.integer) and not self._has_numerals
        if self._conf.kind == "category":
            if is_id:
                raise Unfit(f"is {text}, but its data layer takes a category's name, and no id.")
            return -1
        if not text:
            raise Unfit("is empty, but its data layer needs a class.")
        if is_id or not self._ids:
            return self._own_ids.take(np.float64(_number(cell, words_are_empty=False)))
        raise Unfit(
            f"is {text!r}, which is not one of the classes that the model was trained on. "
            f"{choices(text, list(self._conf.vocabulary))}"
        )

    def _batch_of_one(self, value: Any) -> NDArray[np.int32]:
        return np.array([self._cell(value)], np.int32)

    def encode(self, columns: Sequence[pa.Array]) -> NDArray[np.int32]:
        return by_distinct_value(columns[0], self._cell, np.int32)


class TextField(_CellField):
    """[samples, size] float32, with 1 for each word of the vocabulary that the text has."""

    cell_type = str

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._ids = word_ids(self._conf.vocabulary)

    def _batch_of_one(self, value: Any) -> NDArray[np.float32]:
        text = cell if isinstance(cell := self._single(value), str) else text_of(cell)
        return self.encode([pa.array([text.encode(errors="replace").decode()])])

    def encode(self, columns: Sequence[pa.Array]) -> NDArray[np.float32]:
        return self.from_ids(self.ids(columns[0]))

    def ids(self, texts: pa.Array) -> pa.Array:
        """Each text as a list of its words' ids, with -1 for an unknown word. This is compact."""
        words = words_of(texts.cast(pa.string()))
        ids = by_distinct_value(words.flatten(), lambda word: self._ids.get(word, -1), np.int32)
        return pa.ListArray.from_arrays(words.offsets, ids)

    def from_ids(self, lists: pa.Array) -> NDArray[np.float32]:
        """The batch, for what `ids` gave."""
        ids = lists.flatten().to_numpy()
        rows = np.repeat(np.arange(len(lists)), lists.value_lengths().to_numpy())
        bags = np.zeros((len(lists), self._spec.size), np.float32)
        bags[rows[ids >= 0], ids[ids >= 0]] = 1
        return bags


FIELDS: dict[str, type[_CellField]] = {
    "numbers": NumberField,
    "date": DateField,
    "class": ClassField,
    "category": ClassField,
    "text": TextField,
}
