"""The fields of data layers that read a table's cells: numbers, classes, dates and text.

Each takes one row's Python values, or whole Arrow columns, and gives the same either way.
"""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.base.cells import CommaNumber, NumberOrWord, is_blank, readings
from oarlock.base.checks import describe
from oarlock.base.dates import DayFirst, MonthFirst
from oarlock.base.errors import choices
from oarlock.base.labels import NamedLabel
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.topology.inputs.cell_values import (
    SECONDS_A_DAY,
    by_distinct_value,
    calendar,
    day_of,
    days_of,
    number_in,
    number_of,
    numbers_in,
    unit_patterns,
    with_point,
)
from oarlock.topology.inputs.column_fields import ColumnField, Row
from oarlock.topology.inputs.fields import ArrayField, IntegerField, Unfit
from oarlock.topology.inputs.vocabularies import (
    EXACT_IN_FLOAT,
    PADDING,
    category_ids,
    float_forms,
    meaning_of,
    text_of,
    word_ids,
    words_of,
)
from oarlock.topology.kinds.data import Data

BY_VALUE = ("int", "float", "date")
"""The types of a vocabulary whose entries are found by their value, and not by their spelling."""

_MOST_WORDS_TOLD = 10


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
        if self._conf.unit:
            self.cell_type = None
        self._units = unit_patterns(self._conf)
        self._words: set[str] = set()

    def _batch_of_one(self, value: Any) -> NDArray[Any]:
        if type(value) is Row and str in map(type, value):
            values = np.concatenate(list(map(self._cell, value, self._units)))
        else:
            values = self._cell(value, self._units[0] if len(self._units) == 1 else None)
        if len(values) != self._spec.size:
            raise Unfit(f"has {len(values)} value(s), but its data layer needs {self._spec.size}.")
        return self.from_numbers(values[None])

    def _cell(self, cell: Any, unit: str | None) -> NDArray[np.float64]:
        if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
            return np.ravel(np.ma.filled(cell.astype(np.float64), np.nan))
        if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
            if set(map(type, cell)) <= {int, float}:
                return np.array(cell, np.float64)
            return np.concatenate([self._cell(each, unit) for each in cell])
        return np.array([number_in(cell, self._conf, unit, self._tell)])

    def _tell(self, word: Any) -> None:
        if (found := describe(word)) not in self._words and len(self._words) < _MOST_WORDS_TOLD:
            self._words.add(found)
            warnings.warn(
                f"Column {' or '.join(map(repr, self.columns))} has {found} among numbers, which "
                "counts as an empty cell."
                + " So do any further words."
                * (len(self._words) == _MOST_WORDS_TOLD),
                stacklevel=1,
            )

    def encode(self, columns: Sequence[pa.Array]) -> NDArray[Any]:
        return self.from_numbers(self.numbers(columns))

    def numbers(self, columns: Sequence[pa.Array]) -> NDArray[np.float64]:
        """The values in full precision, and before the offsets."""
        units = self._units if len(columns) == len(self._units) else [None] * len(columns)
        parts = [
            numbers_in(it, self._conf, unit, self._tell)
            for it, unit in zip(columns, units, strict=True)
        ]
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
        days = np.array([day_of(self._single(value), self._day_first)])
        return self.from_numbers(calendar(days, self._conf.periods))

    def numbers(self, columns: Sequence[pa.Array]) -> NDArray[np.float64]:
        return calendar(days_of(columns[0], self._day_first), self._conf.periods)


def _value_of(cell: Any, conf: ColumnsConfig) -> Any:
    """A number, or a date in milliseconds. An empty cell is "", and a word is None."""
    if is_blank(text := text_of(cell)):
        return ""
    if conf.value_type == "date":
        return round(day_of(cell) * SECONDS_A_DAY * 1000)
    found = readings(with_point(text) if conf.decimal_comma and isinstance(cell, str) else text)
    if (spelt := found.get(".", found.get(","))) is None:
        return None
    is_long = conf.value_type == "int" and EXACT_IN_FLOAT <= abs(float(spelt)) < 2**64
    return Decimal(spelt) if is_long else float(spelt)


def value_ids(conf: ColumnsConfig) -> dict[Any, int]:
    """The id for each value of a vocabulary `BY_VALUE`: a number, a date in milliseconds, or ""."""
    as_listed = ColumnsConfig(value_type=conf.value_type)
    ids = {_value_of(entry, as_listed): at for at, entry in enumerate(conf.vocabulary)}
    ids.pop(None, None)
    return {form: ids[it] for it in ids if type(it) is float for form in float_forms(it)} | ids


def unknown(where: str, value: Any) -> str:
    """The note on a value that is no category. A misspelt one looks just like a new one."""
    return (
        f"{where} has {describe(value)}, which the model does not know. Such a value counts as "
        "none of its categories."
    )


class ClassField(_CellField):
    """[samples] int32. A value that the vocabulary lacks is -1 for a category, and else refused.

    Attributes:
        warns: It is still to warn of the first such category.
    """

    warns = True

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        vocabulary = list(self._conf.vocabulary)
        self._is_by_value = self._conf.value_type in BY_VALUE
        self._ids = (value_ids if self._is_by_value else category_ids)(self._conf)
        self._own_ids = IntegerField(data.output.classes or 0)
        self._meanings = {meaning_of(each): at for at, each in enumerate(vocabulary)}
        self._has_numerals = not all(isinstance(each, str) for each in self._meanings)
        # A reader makes floats of whole numbers with a gap among them, which would merge long ids.
        is_long = any(type(each) is Decimal for each in self._ids)
        self.cell_type = str if is_long or (vocabulary and not self._is_by_value) else None

    def _cell(self, cell: Any) -> int:
        cell = self._single(cell)
        cell = cell.class_name if isinstance(cell, NamedLabel) else cell
        text = cell.strip(PADDING) if isinstance(cell, str) else text_of(cell)
        found = self._ids.get(_value_of(cell, self._conf) if self._is_by_value else text)
        if found is None and self._conf.kind == "class":
            found = self._meanings.get(meaning_of(text))
        if found is not None:
            return found
        is_id = isinstance(cell, int | np.integer) and not self._has_numerals
        if self._conf.kind == "category":
            if is_id:
                raise Unfit(f"is {text}, but its data layer takes a category's name, and no id.")
            if self.warns and not is_blank(text):
                self.warns = False
                warnings.warn(unknown(f"Column {self.columns[0]!r}", text), stacklevel=1)
            return -1
        if not text:
            raise Unfit("is empty, but its data layer needs a class.")
        if is_id or not self._ids:
            return self._own_ids.take(np.float64(number_of(cell)))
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
