"""Finding the delimiter and the header of a CSV file, from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from oarlock.base.cells import is_blank, readings
from oarlock.base.checks import describe, flag, one_of, whole_number
from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.readers.sources.tabular.columns import Names, name_list
from oarlock.readers.sources.tabular.csv_records import Dialect, Record, count_lines

FIRST_ROWS = 200

# In order of preference: a comma is the likeliest to be part of a cell.
DELIMITERS = "\t;|,"
_FENCE = re.compile(r"```\w*")
_SYMBOL = (
    r"(?:[kMGcdm\u00b5\u03bcnp]?(?:m|g|s|l|L|Hz|Pa|W|Wh|V|A|J|N|mol|bar|cal)|°[CF]?|deg|K|h|min"
    r"|yrs?|years?|days?|in|ft|mi|lbs?|oz|mph|rpm|ppm|dB|mmHg|pcs|count|%|[$€£¥]|USD|EUR|GBP)"
    r"(?:\^?[23²³])?"
)
_UNIT = re.compile(rf"-|\(.+\)|\[.+\]|{_SYMBOL}(?:/{_SYMBOL})*")


@dataclass(frozen=True)
class Layout:
    """What the user said about a file's layout. None leaves a matter to be found out."""

    names: list[str] | None
    header: bool | None
    skip_lines: int | None
    skip_footer: int | None
    delimiter: str | None
    decimal: str | None
    quote: str | None

    @classmethod
    def checked(
        cls,
        names: Names | None = None,
        header: bool | None = None,
        skip_lines: int | None = None,
        skip_footer: int | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quote: str | None = '"',
    ) -> "Layout":
        """From the options of `readers.csv`."""
        if type(header) is int:
            raise ArgumentError(
                f"header must be True or False, got {header}. skip_lines= says where it is."
            )
        layout = cls(
            None if names is None else name_list("names", names, least=1),
            None if header is None else flag("header", header),
            None if skip_lines is None else whole_number("skip_lines", skip_lines, least=0),
            None if skip_footer is None else whole_number("skip_footer", skip_footer, least=0),
            _character("delimiter", delimiter),
            None if decimal is None else one_of("decimal", decimal, (".", ",")),
            _character("quote", quote),
        )
        if layout.header is False and names is None:
            raise ArgumentError("header=False needs names=[...], with a name for each column.")
        if quote is not None and (quote == delimiter or quote in " \t;|,"):
            raise ArgumentError(f"quote cannot be {quote!r}, which separates cells.")
        return layout


def _character(option: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and len(value) == 1 and value not in "\r\n"):
        return value
    raise ArgumentError(f"{option} must be one character, got {describe(value)}.")


class Header:
    """What stands above a file's data.

    Attributes:
        names: One for each column.
        line: That of the header, or 0 if there is none.
        end: The number of characters above the data.
        repeated: The header's cells if a row that repeats them is sure to be no data, or else none.
        telling_name: The position and text of one of those that stands above numbers.
        fenced: The table stands between two lines of ```, as in Markdown.
        usual_width: The number of cells in most rows.
        has_index: The first column has no name and numbers the rows, as pandas and R write it.
    """

    def __init__(self, file: Path, rows: list[Record], layout: Layout) -> None:
        """`rows` are the first that are not empty."""
        self._file, self._layout = file, layout
        self.names: list[str] = []
        self.line = self.end = 0
        self.repeated: list[str] = []
        self.telling_name = 0, ""
        self.fenced = bool(rows and is_fence(rows[0].cells))
        if self.fenced:
            self.end, rows = rows[0].end, [row for row in rows if not is_fence(row.cells)]
        if not rows:
            below = " below skip_lines" if layout.skip_lines else ""
            raise FileFormatError(f"{file} has no rows{below}.")
        self.usual_width = _usual([len(row.cells) for row in rows])
        if layout.names is not None and not layout.header:
            self.names = layout.names
            if layout.header is None and tidy(rows[0].cells) == layout.names:
                self.end = rows[0].end
        else:
            rows = self._take_header(rows)
        index = _column(rows, 0)
        is_count = all(map(str.isdecimal, index)) and len(set(index)) == len(index)
        self.has_index = is_count and not self.names[0]

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for every column with a name, and no more."""
        found, needed = len(cells), len(self.names)
        if found <= needed:
            return not any(self.names[found:]) or not any(cells)
        # Some programs end every row but the header with a delimiter.
        return not any(cells) or (found == self.usual_width and not any(cells[needed:]))

    def is_data(self, cells: list[str]) -> bool:
        """An empty line is no row, unless the table has one column."""
        if len(cells) == len(self.repeated) and tidy(cells[:1]) == self.repeated[:1]:
            return tidy(cells) != self.repeated
        return not ((cells == [""] and len(self.names) > 1) or (self.fenced and is_fence(cells)))

    def error(self, row: Record, index: int | None, reason: object) -> FileFormatError:
        """An error at the cell of `row` with that `index`."""
        return FileFormatError(f"{self.place(row, index)}: {reason}")

    def place(self, row: Record, index: int | None) -> str:
        """The file, the line and the column of a cell."""
        if index is None:
            return f"{self._file}, line {row.line}"
        line = row.line + sum(map(count_lines, row.cells[:index]))
        name = f" ({self.names[index]!r})" if any(self.names[index : index + 1]) else ""
        return f"{self._file}, line {line}, column {index + 1}{name}"

    def _take_header(self, rows: list[Record]) -> list[Record]:
        """Gives the rows of data."""
        layout = self._layout
        at = 0 if layout.skip_lines is not None else _title_rows(rows, self.usual_width)
        above, header, rows = rows[at - 1], rows[at], rows[at + 1 :]
        self.line, self.end, names = header.line, header.end, tidy(header.cells)
        data = [row for row in rows if tidy(row.cells) != names]
        if layout.header is None and data and _are_units(tidy(data[0].cells), data[1:]):
            self.end, data = data[0].end, data[1:]
        telling = (each for each in enumerate(names) if _is_above_numbers(each[1], each[0], data))
        if found := next(telling, None):
            self.repeated, self.telling_name = names, found
        elif layout.header is None:
            self._refuse_doubtful(header, names, rows)
        if layout.names is not None and len(layout.names) != len(names):
            raise self.error(
                header,
                min(len(names), len(layout.names)),
                f"the header has {len(names)} cells, but names has {len(layout.names)}.",
            )
        if at and not _is_title(above, header, names, data):
            raise self.error(
                above,
                0,
                "this line could be a title, or the header of one column. Pass "
                f"skip_lines={header.line - 1} for a title; else pass a delimiter= that the file "
                "does not hold.",
            )
        self.names = layout.names or names
        return data

    def _refuse_doubtful(self, header: Record, names: list[str], rows: list[Record]) -> None:
        """For a header that stands above no column of numbers."""
        again = next((row for row in rows if tidy(row.cells) == names), None)
        if again and len(names) > 1 and not any(map(readings, names)):
            raise self.error(
                again,
                0,
                f"this line repeats line {header.line}. If that is the header, as in joined "
                "files, delete this one; if the file has no header, pass names=[...].",
            )
        if (index := _data_in_header(names, rows)) is not None:
            raise self.error(
                header,
                index,
                f"{names[index][:60]!r} looks like data, not a column's name. If the file has no "
                "header, pass names=[...]; if this line is the header, pass header=True.",
            )
        if len(rows) > 3 and not any(map(readings, second := tidy(rows[0].cells))):
            words = [_is_above_numbers(cell, at, rows[1:]) for at, cell in enumerate(second)]
            if sum(words) > 1:
                raise self.error(
                    rows[0],
                    words.index(True),
                    "this row has words where all others have numbers, so it may belong to the "
                    "header. Remove it if it does, or pass header=True if it is a sample.",
                )


def first_rows(dialect: Dialect, text: str, line: int = 1) -> list[Record]:
    """The rows at the start of a text that are not empty."""
    filled = (row for row in dialect.records(text, line) if any(map(str.strip, row.cells)))
    return list(islice(filled, FIRST_ROWS))


def sniff(text: str, layout: Layout) -> str:
    """The delimiter that splits the most rows evenly, best of all from the very first."""

    def merit(delimiter: str) -> tuple[bool, bool, int]:
        rows = first_rows(Dialect(delimiter, layout.quote), text)
        widths = [len(row.cells) for row in rows if not is_fence(row.cells)]
        usual = _usual(widths) if widths else 1
        if usual == 1:
            return False, False, -(not widths or widths[0] == 1)
        named = layout.names is None or len(layout.names) == usual
        return named, set(widths[:2]) == {usual}, widths.count(usual)

    merits = {delimiter: merit(delimiter) for delimiter in DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    # A single column must not pass for comma-separated, which would vouch for a decimal point,
    # nor be split where its text has a delimiter.
    return best if merits[best][2] >= 0 else "\t"


def is_fence(cells: list[str]) -> bool:
    """Whether a row is a line that opens or closes code in Markdown."""
    return len(cells) == 1 and _FENCE.fullmatch(cells[0]) is not None


def tidy(cells: list[str]) -> list[str]:
    """With single spaces, as names have them."""
    return [" ".join(cell.split()) for cell in cells]


def _usual(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width > 1))


def _title_rows(rows: list[Record], width: int) -> int:
    """How many rows stand above the header."""
    if width == 1:
        return 0
    # A spreadsheet pads a title with empty cells, to the width of the table.
    filled = [[n for n, cell in enumerate(row.cells) if cell.strip()] for row in rows]
    used = {n for each in filled for n in each}
    lone = [len(used) > 1 and each == [min(used)] for each in filled]
    first = lone.index(False) if False in lone else 0
    for at in range(first, len(rows)):
        if len(rows[at].cells) >= width and 2 * len(filled[at]) > len(used):
            if at == first and _names_groups(rows[at:], used):
                return at + 1
            # Rows of several cells may be a faulty header, so pass over them only for a sure one.
            names = tidy(rows[at].cells)
            sure = at > first and not any(map(readings, names))
            return at if sure and _names_numbers(names, rows[at + 1 :]) else first
    return first


def _names_groups(rows: Sequence[Record], used: set[int]) -> bool:
    """Whether the first row has merged cells, above a row that names every column."""
    if len(rows) < 5 or max(used) >= min(len(rows[0].cells), len(rows[1].cells)):
        return False
    groups, names = tidy(rows[0].cells), tidy(rows[1].cells)
    if all(groups[at] for at in used - {min(used)}) or any(map(readings, groups + names)):
        return False
    if len({names[at] for at in used} - {""}) < len(used) or _are_units(names, rows[2:]):
        return False
    return sum(_is_above_numbers(name, at, rows[2:]) for at, name in enumerate(names)) > 1


def _is_title(row: Record, header: Record, names: list[str], rows: Sequence[Record]) -> bool:
    """Whether `row` cannot be the header of one column of sentences with commas in them."""
    return len(row.cells) > 1 or header.line > row.line + 1 or _names_numbers(names, rows)


def _column(rows: Sequence[Record], index: int) -> list[str]:
    return [row.cells[index].strip() for row in rows if index < len(row.cells)]


def _holds_numbers(rows: Sequence[Record], index: int) -> bool:
    cells = [cell for cell in _column(rows, index) if not is_blank(cell)]
    return bool(cells) and all(map(readings, cells))


def _is_above_numbers(name: str, index: int, rows: Sequence[Record]) -> bool:
    return not is_blank(name) and not readings(name) and _holds_numbers(rows, index)


def _names_numbers(names: list[str], rows: Sequence[Record]) -> bool:
    """Whether some name is text that stands above a column of numbers."""
    return any(_is_above_numbers(name, index, rows) for index, name in enumerate(names))


def _are_units(cells: list[str], rows: Sequence[Record]) -> bool:
    """Whether the row below the header is like `,kg,(cm),-`. Dashes alone may be a sample."""
    units = {at: cell for at, cell in enumerate(cells) if cell}
    if set(units.values()) == {"-"} and (all(cells) or any("-" in row.cells for row in rows)):
        return False
    if any(map(readings, units.values())):
        return False
    if not all(map(_UNIT.fullmatch, units.values())):
        return False
    above_text = [cell for at, cell in units.items() if not _holds_numbers(rows, at)]
    return len(above_text) < len(units) and all(cell[0] in "-([" for cell in above_text)


def _data_in_header(names: list[str], rows: Sequence[Record]) -> int | None:
    """The index of a name that looks like data."""
    if numbers := [index for index, name in enumerate(names) if readings(name)]:
        return numbers[0]
    return next((n for n, name in enumerate(names) if name and name in _column(rows, n)), None)
