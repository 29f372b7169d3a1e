"""Dates and times as people write them, a column at a time."""

import re
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

TIMESTAMP = pa.timestamp("us")
_FEW = 4

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
} | {"sept": 9}
# Databases write the first and the last year for "always" and "never".
_Y, _M, _D = r"(?P<year>[12]\d{3}|0001|9999)", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?(?: ?(?P<half>[ap])m)?"
    r"(?: ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?))?)?)?"
)
_ISO, _DAY_FIRST, _MONTH_FIRST = "2024-12-31", "31/12/2024", "12/31/2024"
_FORMS = {
    _ISO: rf"{_Y}[-/.]{_M}[-/.]{_D}",
    "31.12.2024": rf"{_D}\. ?{_M}\. ?{_Y}",
    _DAY_FIRST: rf"{_D}[-/]{_M}[-/]{_Y}",
    _MONTH_FIRST: rf"{_M}[-/]{_D}[-/]{_Y}",
    "31 Dec 2024": rf"{_D}[- ]{_NAME}[- ]{_Y}",
    "Dec 31, 2024": rf"{_NAME} {_D},? {_Y}",
}

# The usual spellings, in the terms of strptime.
_PLAIN_FORMS = {
    _ISO: ("%Y-%m-%d", "%Y/%m/%d"),
    "31.12.2024": ("%d.%m.%Y",),
    _DAY_FIRST: ("%d/%m/%Y", "%d-%m-%Y"),
    _MONTH_FIRST: ("%m/%d/%Y", "%m-%d-%Y"),
    "31 Dec 2024": ("%d %b %Y", "%d-%b-%Y"),
    "Dec 31, 2024": ("%b %d, %Y", "%b %d %Y"),
}
_PLAIN_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_YEAR, _LEAP_YEAR = "[12][0-9]{3}", "(?:[12][0-9](?:0[48]|[2468][048]|[13579][26])|2000)"
_CALENDAR = (
    (_YEAR, range(1, 13), "(?:0?[1-9]|1[0-9]|2[0-8])"),
    (_YEAR, (1, *range(3, 13)), "(?:29|30)"),
    (_YEAR, (1, 3, 5, 7, 8, 10, 12), "31"),
    (_LEAP_YEAR, (2,), "29"),
)
_MINUTES = r":[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?"
_PLAIN_TIME = (
    rf"(?:[T ](?:[01]?[0-9]|2[0-3]){_MINUTES}(?:Z|[+-][01][0-9]:?[0-5][0-9])?"
    rf"| (?:0?[1-9]|1[0-2]){_MINUTES} [AP]M)?"
)


class DayFirst:
    """The type that a model asks of a table for dates in which 01/02/2024 is in February."""


class MonthFirst:
    """The same for January."""


def date_forms(day_first: bool | None) -> list[str]:
    """The forms that a column may have, each named by an example."""
    ruled_out = {None: None, True: _MONTH_FIRST, False: _DAY_FIRST}[day_first]
    return [form for form in _FORMS if form != ruled_out]


def is_day_first(forms: list[str]) -> bool | None:
    """What a column that fits just these forms shows of the order of day and month."""
    return {(_DAY_FIRST,): True, (_MONTH_FIRST,): False}.get(tuple(forms))  # type: ignore[arg-type]


@cache
def valid_dates(form: str) -> str:
    """A pattern of the usual spellings of this form, which matches no day that does not exist."""
    names, days = _MONTHS.title().split(), []
    for spelling, (year, months, day) in product(_PLAIN_FORMS[form], _CALENDAR):
        parts = {
            "%Y": year,
            "%m": f"(?:{'|'.join('0?' * (each < 10) + str(each) for each in months)})",
            "%b": f"(?:{'|'.join(names[each - 1][:3] for each in months)})",
            "%d": day,
            ".": r"\.",
        }
        days.append("".join(parts.get(each, each) for each in re.findall("%?.", spelling)))
    return f"(?:{'|'.join(days)}){_PLAIN_TIME}"


def is_year_first(text: str) -> bool:
    """Whether it is a date like 2024-12-31, with or without a time."""
    return re.fullmatch(valid_dates(_ISO), text) is not None


def fitting_forms(cells: pa.Array, forms: list[str]) -> list[str]:
    """Those of `forms` in which every cell that is not null is a date."""
    if not forms or not len(cells := cells.drop_null()):
        return forms
    first = cells[0].as_py().strip().lower()
    likely = (form for form in forms if re.fullmatch(_FORMS[form] + _TIME, first))
    return [form for form in likely if not read_dates(cells, form).null_count]


def plain_dates(cells: pa.Array, form: str) -> pa.Array | None:
    """As Arrow reads them, ten times quicker, if they all have one of the usual spellings."""
    for kind in (TIMESTAMP, pa.timestamp("us", "UTC")) if form == _ISO else ():
        with suppress(pa.ArrowInvalid):
            # A cast that fails goes on to the last cell, and makes a message for each.
            cells[:_FEW].cast(kind)
            # It takes any four digits for a year.
            ends = pc.min_max(cells).as_py().values()
            if all(each is None or each.startswith(("1", "2")) for each in ends):
                return cells.cast(kind).cast(TIMESTAMP)
    # strptime would make March 2 of February 30.
    if not pc.match_substring_regex(cells, f"^(?:{valid_dates(form)})$").false_count:
        for day, time in product(_PLAIN_FORMS[form], _PLAIN_TIMES):
            with suppress(pa.ArrowInvalid):
                pc.strptime(cells[:_FEW], day + time, "us")
                return pc.strptime(cells, day + time, "us")
    return None


def read_dates(cells: pa.Array, form: str) -> pa.Array:
    """The cells as timestamps, in UTC if they name a zone. One that is no date becomes null."""
    if (dates := plain_dates(cells, form)) is not None:
        return dates
    # Arrow's strptime knows no fractions of a second, and no optional parts.
    text = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    parts = pc.extract_regex(text, f"^{_FORMS[form]}{_TIME}$")

    def part(name: str) -> pa.Array:
        return pc.struct_field(parts, name).fill_null("")

    def number(digits: pa.Array) -> NDArray[Any]:
        return np.asarray(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))

    named = pc.index_in(part("month"), pa.array(list(_MONTH_NUMBERS)))
    month = np.asarray(pa.array(list(_MONTH_NUMBERS.values())).take(named).fill_null(0))
    months = ((number(part("year")) - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (number(part("day")) - 1).astype("timedelta64[D]")
    hour, half = number(part("hour")), np.asarray(part("half"))
    valid = (month > 0) & (days.astype(months.dtype) == months)
    valid &= hour < np.where(half == "", 24, 13)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    zone = number(part("zone_hour")) * 60 + number(part("zone_minute"))
    zone = np.where(np.asarray(part("sign")) == "-", -zone, zone)
    seconds = (hour * 60 + number(part("minute")) - zone) * 60 + number(part("second"))
    micros = seconds * 10**6 + number(pc.ascii_rpad(part("fraction"), 6, "0"))
    return pa.array(days + micros.astype("timedelta64[us]"), TIMESTAMP, mask=~valid)
