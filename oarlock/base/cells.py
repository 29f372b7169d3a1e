"""Numbers as people write them in the cells of a table.

The patterns mean the same to Python, which looks at single cells, and to Arrow, at whole columns.
"""

import re

BLANKS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "\\n"}
    | {"#na", "nan", "-nan", "nat", "null", "none"}
    | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
SPELLING = str.maketrans(
    {"\u2212": "-", "\u2019": "'", "\u00a0": " ", "\u2009": " ", "\u202f": " "}
    | {chr(ord(each) + 0xFEE0): each for each in "0123456789.,+-"}  # full width
)
PADDED = r"0[0-9]+"
# Accountants write a negative number in brackets, or with its sign behind.
NEGATIVE = r"\(([0-9][0-9.,' ]*)\)|([0-9][0-9.,' ]*)-"
# 192.168.100.200, 555 123 456 and (1) are numbers only among numbers.
IDENTIFIER = r"[0-9]{1,3}(?:( [0-9]{3})+|(\.[0-9]{3}){2,}|(,[0-9]{3}){2,})|\(.*\)|.*-"
# $1,200 is never a dollar and a fifth.
POINT_CURRENCY = "[$£¥]"
# For each decimal mark, what may stand between thousands.
GROUPING = {".": ", '", ",": ". '"}


def _syntax(mark: str) -> str:
    groups = "|".join(rf"(?:[{each}][0-9]{{3}})+" for each in GROUPING[mark])
    return (
        rf"[+-]?(?:(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
        rf"|[1-9][0-9]{{0,2}}(?:{groups})(?:[{mark}][0-9]+)?)"
    )


SYNTAX = {mark: _syntax(mark) for mark in GROUPING}
_TO_PYTHON = {mark: str.maketrans(mark, ".", others) for mark, others in GROUPING.items()}


_UNIT_IN_NAME = re.compile(r"[ _(\[]([^\W\d_]{1,7}[23]?|°[CF]?|[%$€£¥])[)\]]?$")
WITHOUT_UNIT = r"\1\2\3\4"
_SIGNS = {"pct": "%", "percent": "%", "usd": "$", "eur": "€", "gbp": "£", "jpy": "¥", "cny": "¥"}
# Any other word before a number makes a name of it, as `Stage 2` under `Tumor Stage`.
_BEFORE_NUMBER = re.compile(
    r"[%$€£¥]|pct|percent|usd|eur|gbp|jpy|cny|chf|cad|aud|nzd|inr|brl|mxn|sek|nok|dkk|pln|kr|rs"
)


class CommaNumber:
    """The type that a model asks of a table for numbers, if it reads text with a decimal comma."""


class NumberOrWord:
    """The type that a model asks of a table for numbers among which a word counts as empty."""


class BadCell(Exception):
    """A value does not fit its column. The reader adds the file, the line and the column.

    Attributes:
        row: Its place in the batch that was being read.
    """

    def __init__(self, reason: str, row: int = 0) -> None:
        super().__init__(reason)
        self.row = row


def is_blank(cell: str) -> bool:
    """Whether `cell` is one of the usual ways to write that a number is missing."""
    return cell.lower() in BLANKS


def unit_pattern(name: str) -> str | None:
    """That of a number with the unit that ends a column's name: `5 kg` under `weight (kg)`.

    Only a currency or a percent sign may come first. `WITHOUT_UNIT` expands to the number alone.
    """
    if not (found := _UNIT_IN_NAME.search(name.translate(SPELLING))):
        return None
    unit = found[1]
    # A header in capitals says nothing of the unit's letter case, but mW is not MW.
    spellings = {unit, unit.lower() if unit.isupper() or unit.istitle() else unit}
    if unit.lower() in _SIGNS:
        spellings |= {_SIGNS[unit.lower()], unit.upper()}
    units = "|".join(each.replace("$", "[$]") for each in sorted(spellings))
    space = "[ \u00a0\u202f]*"
    before = units if _BEFORE_NUMBER.fullmatch(unit.lower()) else r"[^\s\S]"
    first = rf"^ *([+(-]?)(?:{before}){space}([+(-]?[.,]?[0-9].*)$"
    return rf"{first}|^(.*[0-9]){space}(?:{units})(\)?) *$"


def is_padded(cell: str) -> bool:
    """Whether `cell` is like 007, which would lose its zeros as a number."""
    return re.fullmatch(PADDED, cell) is not None


def readings(cell: str) -> dict[str, str]:
    """Python's spelling of `cell`, under each decimal mark with which it is a number."""
    cell = cell if cell.isascii() else cell.translate(SPELLING)
    if negative := re.fullmatch(NEGATIVE, cell):
        cell = negative.expand(r"-\1\2")
    return {
        mark: cell.translate(_TO_PYTHON[mark])
        for mark, syntax in SYNTAX.items()
        if re.fullmatch(syntax, cell)
    }
