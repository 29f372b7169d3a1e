"""Columns of text: what type their cells have, and their values in that type."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.cells import (
    BLANKS,
    GROUPING,
    IDENTIFIER,
    NEGATIVE,
    PADDED,
    SPELLING,
    SYNTAX,
    WITHOUT_UNIT,
    BadCell,
    readings,
    unit_pattern,
)
from oarlock.base.checks import describe
from oarlock.base.dates import TIMESTAMP, date_forms, fitting_forms, valid_dates

_BLANKS = pa.array(sorted(BLANKS))
_TRUTHS = pa.array(["false", "true"])
_INFINITE = r"(?i:[+-]?inf(inity)?)"
_INT64_LIMIT = 2.0**63
_FEW = 32
KNOWN_GAPS = ("", "NA", "NaN", "nan")


class Evidence:
    """What the cells of one column have shown of its type.

    Attributes:
        gaps: Some cell is empty, or says that its value is missing.
        has_values: Some cell does not.
        marks: The decimal marks of the numbers that can be read in one way only, as they came.
        dotted: Some number is like 1.234, which can be read in two.
        date_forms: Those that every value fits.
    """

    def __init__(self, decimal: str | None, day_first: bool | None) -> None:
        self.gaps = self.dotted = False
        self.marks = {decimal: None} if decimal else {}
        self.date_forms = date_forms(day_first)
        self._decimal = decimal
        self._cells = self.has_values = self._numbers = self._truths = self._words = False
        self._padded = self._long = False
        self._fraction_under: set[str] = set()

    @property
    def is_numeric(self) -> bool:
        """Whether the cells are numbers, and none would lose a digit as one."""
        is_code = self._padded or (self._long and not self._fraction_under)
        return self._numbers and not (self._words or self._truths or is_code)

    @property
    def is_whole(self) -> bool:
        """Whether no number has a fraction, whichever the decimal mark is."""
        return not self._fraction_under

    def type(self, mark: str | None) -> pa.DataType:
        """The column's type, in a file with this decimal mark."""
        if self.is_numeric:
            whole = (mark or ".") not in self._fraction_under and not self._long
            return pa.int64() if whole else pa.float64()
        if self._truths and not (self._numbers or self._words):
            return pa.bool_()
        if self.has_values and len(self.date_forms) == 1:
            return TIMESTAMP
        return pa.string() if self._cells else pa.null()

    def known_cells(self, text: str, quote: str, delimiter: str) -> str | None:
        """A pattern of cells that would show nothing new, given that of any `text`."""
        if self._words and not self.date_forms:
            return text
        if (values := self._known_values()) is None:
            return None
        # A decimal comma, or that of a date, may need the quotes.
        if delimiter in "".join(self.date_forms if self._words else self.marks):
            return f"{quote}(?:{values}){quote}{'|' * self.gaps}" if quote else None
        return f"{values}|{quote}(?:{values}){quote}"

    def known_column(self) -> tuple[pa.DataType, Callable[[pa.Array], bool]] | None:
        """The type for Arrow to read more cells in, and a test that those show nothing new."""
        gaps, is_text = self.gaps, self._words and not self.date_forms
        if is_text:
            return pa.string(), lambda _: True
        if (values := self._known_values()) is None:
            return None
        if self.is_numeric and not self._long:

            def are_known(numbers: pa.Array) -> bool:
                total = pc.sum(numbers, min_count=0).as_py()
                return math.isfinite(total) and (gaps or not numbers.null_count)

            return pa.int64() if self.is_whole else pa.float64(), are_known
        return pa.string(), lambda cells: bool(_matches(cells.fill_null(""), values).all())

    def _known_values(self) -> str | None:
        """Arrow reads such numbers as we do, and none is too large for it."""
        number, mark = "-?(?:0|[1-9][0-9]{0,17})", "".join(self.marks)
        if self._words:
            dates = valid_dates(self.date_forms[0]) if len(self.date_forms) == 1 else None
            return f"{dates}|NA|" if dates and self.gaps else dates
        if self._truths:
            truths = "(?i:true|false)" + "|NA|" * self.gaps
            return None if self._numbers else truths
        if not self._numbers:
            return None if self._cells else "(?:)"
        if self._fraction_under:
            if len(mark) != 1 or mark not in self._fraction_under:
                return None
            number += rf"(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9][0-9]?)?"
        return "|".join([number, *KNOWN_GAPS]) if self.gaps else number

    def add(self, cells: pa.Array) -> None:
        """Look at more of the column."""
        if not self._cells and len(cells) > _FEW:
            # The first cells show what to expect, which makes the others quick.
            self.add(cells[:_FEW])
        self.gaps |= cells.null_count > 0
        self._cells |= cells.null_count < len(cells)
        if self._words and not self.date_forms:
            return
        if self._words or self._truths or not self._add_plain(cells):
            self._add_any(pc.unique(cells))

    def _add_plain(self, cells: pa.Array) -> bool:
        """Most columns hold nothing but numbers like those before, which is quick to see."""
        mark = next(iter(self.marks), None)
        if _has_leading_zero(cells) or (numbers := _plain_numbers(cells, mark)) is None:
            return False
        if not self._fraction_under.issuperset(mark or ".,"):
            if any(map(_joined(cells).__contains__, b".,eEiI")):
                return False
            self._note_sizes(numbers)
        self.gaps |= numbers.null_count > 0
        if numbers.null_count < len(numbers):
            self.has_values = self._numbers = True
            self.date_forms = []
        return True

    def _add_any(self, cells: pa.Array) -> None:
        values = without_blanks(cells)
        self.gaps |= values.null_count > 0
        if not len(values := values.drop_null()):
            return
        self.has_values = True
        self.date_forms = fitting_forms(values, self.date_forms)
        if self._words:
            return
        signed = _signed(values := _respelled(values))
        under = {mark: _matches(signed, SYNTAX[mark]) for mark in self._decimal or SYNTAX}
        is_number = np.logical_or.reduce(list(under.values()))
        is_truth = np.asarray(pc.is_in(pc.ascii_lower(values), _TRUTHS))
        self._truths |= bool(is_truth.any())
        self._words |= not (is_number | is_truth | _matches(values, _INFINITE)).all()
        self._numbers |= (is_number & ~_matches(values, IDENTIFIER)).any()
        self._padded |= _matches(values, PADDED).any()
        for mark, fits in under.items():
            if (fits & _matches(values, f".*[{mark}eE].*")).any():
                self._fraction_under.add(mark)
            elif not self._fraction_under:
                self._note_sizes(_in_python(signed.filter(fits), mark).cast(pa.float64()))
        if not self._decimal:
            by_point = under["."][under["."] != under[","]].tolist()
            self.marks |= {"." if each else ",": None for each in dict.fromkeys(by_point)}
            self.dotted |= (under["."] & under[","] & _matches(values, r".*\..*")).any()

    def _note_sizes(self, numbers: pa.Array) -> None:
        self._long |= (pc.max(pc.abs(numbers)).as_py() or 0) >= _INT64_LIMIT


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers.

    Attributes:
        mark: The decimal mark, if anything shows it.
        doubtful: Those of "." and "," that may be either kind of mark in a number like 1,234.
    """

    mark: str | None
    doubtful: str = ""

    @classmethod
    def of(cls, columns: Iterable[Evidence], expects_point: bool) -> "Notation":
        """That of a file's `columns` of numbers. Commas between cells speak for a point."""
        columns = list(columns)
        marks = list({mark: None for column in columns for mark in column.marks})
        if not marks:
            by_point = expects_point and any(column.dotted for column in columns)
            return cls(".") if by_point else cls(None, ".,")
        if len(marks) > 1:
            return cls(marks[0], ".,")
        return cls(marks[0], "." if expects_point and marks[0] == "," else "")


def without_blanks(cells: pa.Array) -> pa.Array:
    """With null for NA and the like, and no spaces around the others."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _BLANKS), None, cells)


def without_empty(cells: pa.Array) -> pa.Array:
    """With null for an empty string."""
    is_empty = pc.equal(cells, "")
    return pc.if_else(is_empty, None, cells) if is_empty.true_count else cells


def without_unit(cells: pa.Array, column: str) -> pa.Array:
    """Numbers without the unit that their column's name states."""
    pattern = unit_pattern(column)
    return pc.replace_substring_regex(cells, pattern, WITHOUT_UNIT) if pattern else cells


def is_match(data: bytes, pattern: str) -> bool:
    """Whether RE2's `pattern` fits the whole of some UTF-8. That is quicker than any parsing."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    text = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
    return bool(pc.match_substring_regex(text, rf"\A(?:{pattern})\z").true_count)


def is_word(cells: pa.Array) -> Any:
    """For each cell, whether it is text that is neither a number nor says that one is missing."""
    values = _signed(_respelled(without_blanks(cells)))
    return ~_matches(values.fill_null("0"), "|".join([*SYNTAX.values(), _INFINITE]))


def read_truths(cells: pa.Array) -> pa.Array:
    """True and false in any letter case, or 1 and 0."""
    values = pc.ascii_lower(without_blanks(cells))
    known = pc.index_in(values, pa.array(["false", "true", "0", "1"]))
    refuse(cells, pc.and_(known.is_null(), values.is_valid()), "{} where true or false is needed")
    return pa.array([False, True, False, True]).take(known)


def read_numbers(cells: pa.Array, notation: Notation, kind: pa.DataType, way_out: str) -> pa.Array:
    """The cells as int64 or float64. `way_out` is the advice for one that is no number."""
    whole = kind == pa.int64()
    # Arrow would read 0x10 as a whole number.
    if whole and b"x" not in _joined(cells).lower():
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind)
    in_doubt = any(ord(each) in _joined(cells) for each in notation.doubtful)
    spellings = cells
    if in_doubt or whole or (numbers := _plain_numbers(cells, notation.mark)) is None:
        spellings = _spellings(cells, notation, way_out)
        numbers = spellings.cast(pa.float64())
    refuse(cells, pc.is_inf(numbers), "{}, which is infinite or too large for a number", way_out)
    if not whole:
        return numbers
    refuse(cells, pc.not_equal(pc.floor(numbers), numbers), "{} in a column of whole numbers")
    if (pc.max(pc.abs(numbers)).as_py() or 0) < 2.0**53:
        return numbers.cast(kind)
    exact = [each and int(Decimal(each)) for each in spellings.to_pylist()]
    beyond = np.array([not -(2**63) <= (each or 0) < 2**63 for each in exact])
    refuse(cells, beyond, "{}, which takes more than 64 bits", way_out)
    return pa.array(exact, kind)


def refuse(cells: pa.Array, unfit: Any, complaint: str, way_out: str = "") -> None:
    """Raise BadCell for the first cell that is `unfit`. `complaint` has {} for its value."""
    if (row := first_true(unfit)) is not None:
        found = complaint.replace("{}", describe(cells[row].as_py()), 1)
        raise BadCell(f"found {found}. Correct it{f', or {way_out}' if way_out else ''}.", row)


def first_true(mask: Any) -> int | None:
    """The index of the first true value of an Arrow or NumPy array."""
    if isinstance(mask, np.ndarray):
        return int(mask.argmax()) if mask.any() else None
    return int(pc.index(mask, True).as_py()) if mask.true_count else None


def _spellings(cells: pa.Array, notation: Notation, way_out: str) -> pa.Array:
    """Each number as Python would write it."""
    values = _signed(_respelled(without_blanks(cells)))
    values = pc.coalesce(pc.index_in(pc.ascii_lower(values), _TRUTHS).cast(pa.string()), values)
    mark = notation.mark or "."
    unfit = ~_matches(values.fill_null("0"), f"{SYNTAX[mark]}|{_INFINITE}")
    if notation.doubtful:
        unfit |= _matches(values, rf"[+-]?[1-9][0-9]{{0,2}}[{notation.doubtful}][0-9]{{3}}")
    if (row := first_true(unfit)) is None:
        return _in_python(values, mark)
    found = readings(cell := cells[row].as_py().strip())
    reason = f"found {describe(cell)} where a number is needed. Correct it, or {way_out}."
    if len(found) == 2:
        reason = (
            f"{cell!r} could be {found['.']} or {found[',']}. Pass decimal='.' for the first, or "
            "decimal=',' for the second."
        )
    elif found:
        reason = (
            f"{cell[:60]!r} is not a number in a file whose decimal mark is {mark!r}. Write all "
            "numbers one way, or name the mark with decimal= and give text columns the type str "
            "with types=."
        )
    raise BadCell(reason, row)


def _plain_numbers(cells: pa.Array, mark: str | None) -> pa.Array | None:
    """The cells as float64 if Arrow reads them as we would, and else None."""
    if mark != "." and b"." in _joined(cells):
        return None
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        try:
            numbers = without_blanks(cells).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
    return without_nan(numbers)


def without_nan(numbers: pa.Array) -> pa.Array:
    """With null in its place."""
    missing = pc.is_nan(numbers)
    return pc.if_else(missing, None, numbers) if missing.true_count else numbers


def bytes_and_offsets(cells: pa.Array) -> tuple[Any, Any]:
    """The memory of an array of strings, and where each starts in it."""
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(data or b"", np.uint8), starts


def _joined(cells: pa.Array) -> bytes:
    data, offsets = bytes_and_offsets(cells)
    return bytes(data[offsets[0] : offsets[-1]].data)


def _has_leading_zero(cells: pa.Array) -> bool:
    """Or a leading space, which may hide one."""
    data, offsets = bytes_and_offsets(cells)
    if not len(data):
        return False
    starts = offsets[:-1].astype(np.intp)
    first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    suspect = ((first == ord("0")) & (second >= ord("0"))) | (first <= ord(" "))
    return bool(suspect.any() and (suspect & (np.diff(offsets) > 1)).any())


def _matches(cells: pa.Array, pattern: str) -> Any:
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$").fill_null(False))


def _respelled(cells: pa.Array) -> pa.Array:
    if _joined(cells).isascii():
        return cells
    return pa.array([each and each.translate(SPELLING) for each in cells.to_pylist()], pa.string())


def _signed(cells: pa.Array) -> pa.Array:
    if not (pc.ends_with(cells, ")").true_count or pc.ends_with(cells, "-").true_count):
        return cells
    return pc.replace_substring_regex(cells, f"^(?:{NEGATIVE})$", r"-\1\2")


def _in_python(cells: pa.Array, mark: str) -> pa.Array:
    for separator in GROUPING[mark]:
        cells = pc.replace_substring(cells, separator, "")
    return pc.replace_substring(cells, mark, ".")
