"""The number or the date in a table's cell, for one cell and for a whole Arrow column."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.base.cells import (
    BLANKS,
    POINT_CURRENCY,
    SPELLING,
    WITHOUT_UNIT,
    is_blank,
    readings,
    unit_pattern,
)
from oarlock.base.checks import describe
from oarlock.base.dates import date_forms, fitting_forms, is_year_first, read_dates
from oarlock.proto.model_config_pb2 import ColumnsConfig
from oarlock.topology.inputs.fields import Unfit
from oarlock.topology.inputs.vocabularies import PADDING, text_of

SECONDS_A_DAY = 86_400
_AMOUNT = re.compile(
    r"[+(-]?(?:([$€£¥]) *[(-]?([.,]?[0-9][0-9.,' ]*)"
    r"|([.,]?[0-9][0-9.,' ]*?) *([^\W\d_]{1,3}|°[CF]?|[%$€£¥]))\)?"
)
# A spreadsheet's accounting format shows zero as `$ -`.
_NIL = re.compile(r"(?<=^[$€£¥]) *-$|^- *(?=[$€£¥]$)")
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


def split_amount(text: str) -> tuple[str, str] | None:
    """The digits and the unit of `$1,200`, `12%` or `5 kg`, without the sign."""
    found = _AMOUNT.fullmatch(_respelled(text))
    return found and (found[2] or found[3], found[1] or found[4])


def _respelled(amount: str) -> str:
    return _NIL.sub("0", amount.strip(PADDING).translate(SPELLING))


def number_in(
    cell: Any, conf: ColumnsConfig, unit: str | None, on_word: Callable[[Any], object]
) -> float:
    """`number_of`, as a data layer reads it. `unit` is what `unit_patterns` gave for the column."""
    if unit and isinstance(cell, str):
        is_clear = conf.unit or re.search(POINT_CURRENCY, cell)
        cell, has_unit = re.subn(unit, WITHOUT_UNIT, _respelled(cell))
        # Python writes no unit, so this has the decimal mark of the training file.
        if has_unit and is_clear and (found := readings(cell).get(".,"[conf.decimal_comma])):
            return float(found)
    if conf.decimal_comma and isinstance(cell, str):
        cell = with_point(cell)
    return number_of(cell, on_word if conf.words_are_empty else None)


def unit_patterns(conf: ColumnsConfig) -> list[str | None]:
    """For each column, that of a number with the layer's unit, or with the one in its name."""
    return [unit_pattern(f"({conf.unit})" if conf.unit else name) for name in conf.columns]


def numbers_in(
    cells: pa.Array, conf: ColumnsConfig, unit: str | None, on_word: Callable[[Any], object]
) -> NDArray[np.float64]:
    """`number_in` for a column, in the shape that `numbers_of` gives."""
    number = partial(number_in, conf=conf, unit=unit, on_word=on_word)
    if conf.decimal_comma and pa.types.is_string(cells.type):
        return by_distinct_value(cells, number, np.float64)[:, None]
    return numbers_of(cells, number)


def number_of(cell: Any, on_word: Callable[[Any], object] | None = None) -> float:
    """NaN for an empty cell. A word is refused, or with `on_word` is shown to that and is NaN."""
    if isinstance(cell, timedelta | np.timedelta64):
        return float(np.timedelta64(cell) / np.timedelta64(1, "s"))
    text = text_of(cell).lower()
    if text in ("true", "false"):
        return float(text == "true")
    # Python alone reads 1_000, and the digits of other scripts.
    if text.isascii() and "_" not in text:
        with suppress(ValueError):
            return float(text)
    if is_blank(text):
        return math.nan
    found = readings(text)
    if "." in found and (len(found) == 1 or "," not in normalize("NFKC", text)):
        return float(found["."])
    if found or _WITH_COMMA.fullmatch(text):
        raise Unfit(f"has {describe(cell)}, whose decimal mark is unclear. Write it like 1234.5.")
    if on_word is None:
        raise Unfit(f"has {describe(cell)}, but its data layer needs a number.")
    if split_amount(text):
        raise Unfit(f"has {describe(cell)} among plain numbers. Correct it, or leave out its unit.")
    on_word(cell)
    return math.nan


def numbers_of(column: pa.Array, number: Callable[[Any], float] = number_of) -> NDArray[np.float64]:
    """[rows, width], by `number` unless Arrow reads all. Only a column of lists is wider than 1."""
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
            return np.asarray(column.cast(pa.float64(), safe=False))[:, None]
    return by_distinct_value(column, number, np.float64)[:, None]


def with_point(text: str) -> str:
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
    return by_distinct_value(column, lambda it: day_of(it, day_first), np.float64)


def day_of(cell: Any, day_first: bool | None = None) -> float:
    """As `days_of`, for one cell."""
    if is_blank(text := text_of(cell)):
        return math.nan
    # Python alone reads 20241231 and 2024-W01.
    if is_year_first(text):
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
