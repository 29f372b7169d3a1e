"""Numbers as people write them in the cells of a table."""

import math
import re
from decimal import Decimal

_BLANKS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "\\n"}
    | {"nan", "null", "none"}
)
_TRUTHS = {"true": 1, "false": 0}
_SPELLING = str.maketrans(
    {"\u2212": "-", "\u2019": "'", "\u00a0": " ", "\u2009": " ", "\u202f": " "}
)
_WHOLE = re.compile(r"[+-]?[0-9]{1,300}")
_POINTED = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_PADDED = re.compile(r"0[0-9]+")
_GROUPS_ALONE = re.compile(r"[0-9]{1,3}(?:( [0-9]{3})+|(\.[0-9]{3}){2,}|(,[0-9]{3}){2,})")


def _syntax(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands} '])[0-9]{{3}}(?:\1[0-9]{{3}})*"
    return re.compile(
        rf"[+-]?(?:(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
        rf"|{grouped}(?:[{decimal}][0-9]+)?)"
    )


_SYNTAX = {".": _syntax(".", ","), ",": _syntax(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_NOT_PLAIN = {
    None: re.compile(r"[^0-9+\- ]"),
    ".": re.compile(r"[^0-9+\- .eE]"),
    ",": re.compile(r"[^0-9+\- ,eE]"),
}


class BadCell(Exception):
    """A value does not fit its column. The reader adds the file, the line and the column."""


class NotANumber(Exception):
    """A cell holds text, or nothing."""


def is_blank(cell: str) -> bool:
    """Whether `cell` is one of the usual ways to write that a number is missing."""
    return cell.lower() in _BLANKS


def is_padded(cell: str) -> bool:
    """Whether `cell` is like 007, which would lose its zeros as a number."""
    return _PADDED.fullmatch(cell) is not None


def may_be_identifier(cell: str) -> bool:
    """Whether `cell` is like 192.168.100.200 or 555 123 456, a number only among numbers."""
    return _GROUPS_ALONE.fullmatch(cell) is not None


def readings(cell: str) -> dict[str, str]:
    """Python's spelling of `cell`, under each decimal mark with which it is a number."""
    if _WHOLE.fullmatch(cell):
        return {".": cell, ",": cell}
    if not cell.isascii():
        cell = cell.translate(_SPELLING)
    return {
        mark: cell.translate(_TO_PYTHON[mark])
        for mark, syntax in _SYNTAX.items()
        if syntax.fullmatch(cell)
    }


class Numerals:
    """Reads one file's numbers. The first that shows the decimal mark fixes it for the rest."""

    def __init__(self, decimal: str | None, expects_point: bool = False) -> None:
        self.decimal = decimal
        self._expects_point = expects_point

    def spelling(self, cell: str) -> str:
        """Python's spelling of the number in `cell`."""
        if self.decimal == "." and _POINTED.fullmatch(cell):
            return cell
        found = readings(cell)
        if not found:
            if cell.lower() in _TRUTHS:
                return str(_TRUTHS[cell.lower()])
            raise NotANumber
        if len(found) == 1:
            self.decimal = self.decimal or next(iter(found))
        elif found["."] == found[","]:
            return found["."]
        else:
            hint = "." if self._expects_point and "." in cell else None
            self.decimal = self.decimal or hint
            if self.decimal is None or hint not in (None, self.decimal):
                raise BadCell(
                    f"{cell!r} could be {found['.']} or {found[',']}. Pass decimal='.' for the "
                    "first, or decimal=',' for the second."
                )
        if self.decimal not in found:
            raise BadCell(
                f"{cell[:60]!r} is not a number in a file whose decimal mark is {self.decimal!r}. "
                "Write all numbers one way, or name the mark with decimal= and give text columns "
                "the type str with types=."
            )
        return found[self.decimal]

    def real(self, cell: str) -> float:
        value = float(self.spelling(cell))
        if not math.isfinite(value):
            raise BadCell(
                f"{cell[:60]!r} is too large for a number. Correct it, or give the column the "
                "type str with types=."
            )
        return value

    def whole(self, cell: str) -> int | None:
        """The number in `cell`, or None if it has a fraction."""
        if _WHOLE.fullmatch(cell):
            return int(cell)
        if self.real(cell) == 0:
            return 0
        exact = Decimal(self.spelling(cell))
        return int(exact) if exact == int(exact) else None

    def plain(self, cells: list[str]) -> list[float] | None:
        """All of `cells` at speed, or None if one of them needs a closer look."""
        if _NOT_PLAIN[self.decimal].search("".join(cells)):
            return None
        if self.decimal == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return list(map(float, cells))
        except ValueError:
            return None
