"""Splitting a CSV file into rows, and finding its delimiter and its header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from oarlock.base.errors import FileFormatError
from oarlock.readers.sources.tabular.cells import is_blank, readings
from oarlock.readers.sources.tabular.columns import file_error

SURVEY_ROWS = 2000
SURVEY_CHARACTERS = 1 << 20

# In order of preference: a comma is the likeliest to be part of a cell.
_DELIMITERS = "\t;|,"
_LINES_TO_SNIFF = 200
_TOTAL = re.compile(r"(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|average|mean):?", re.I)


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """What the user said about a file's layout. None leaves a matter to be found out."""

    delimiter: str | None
    quote: str | None
    header: bool | None
    names: list[str] | None
    skip_lines: int | None
    skip_footer: int | None


class Table:
    """One pass over a file: its column names, its first rows, and then the others."""

    def __init__(self, file: Path, lines: Iterator[str], layout: Layout) -> None:
        self.file, self._layout = file, layout
        self.names: list[str] = []
        self.header_line = 0
        self._characters = 0
        skipped = layout.skip_lines or 0
        lines = islice((part + "\n" for line in lines for part in line.split("\r")), skipped, None)
        head = _first_lines(lines)
        self.delimiter = layout.delimiter or _sniff(head, layout)
        self._rows = self._without_footer(self._split(chain(head, lines), skipped))
        self.first: list[Row] = []
        try:
            for row in self._rows:
                self.first.append(row)
                if len(self.first) > SURVEY_ROWS or (
                    self._characters > SURVEY_CHARACTERS and len(self.first) > 20
                ):
                    break
        except _BadQuote as fault:
            raise self._quote_error(fault) from None
        if not self.first:
            raise FileFormatError(f"{file} has no rows{' below skip_lines' if skipped else ''}.")
        self._usual_width = _usual([len(row.cells) for row in self.first])
        self._take_header()
        if not self.first:
            raise FileFormatError(f"{file} has a header, but no rows below it.")
        for row in self.first:
            self._check_width(row)

    def rows(self) -> Iterator[Row]:
        """All the rows of data, each with a cell for every name."""
        yield from self.first
        try:
            for row in self._rows:
                self._check_width(row)
                yield row
        except _BadQuote as fault:
            raise self._quote_error(fault) from None

    def error(self, row: Row, index: int, reason: object) -> FileFormatError:
        """An error at the cell of `row` with that `index`."""
        line = row.line + sum(cell.count("\n") for cell in row.cells[:index])
        name = f" ({self.names[index]!r})" if any(self.names[index : index + 1]) else ""
        return file_error(self.file, line, f"column {index + 1}{name}", reason)

    def _split(self, lines: Iterator[str], skipped: int) -> Iterator[Row]:
        record: list[str] = []

        def recorded() -> Iterator[str]:
            for text in lines:
                record.append(text)
                self._characters += len(text)
                yield text

        line = skipped + 1
        try:
            for cells in _reader(recorded(), self.delimiter, self._layout.quote, strict=True):
                if any(map(str.strip, cells)):
                    yield Row(line, cells)
                line += len(record)
                record.clear()
        except csv.Error as error:
            raise _BadQuote(line, "".join(record), str(error)) from None

    def _without_footer(self, rows: Iterator[Row]) -> Iterator[Row]:
        footer = self._layout.skip_footer
        held: deque[Row] = deque()
        for row in rows:
            held.append(row)
            if len(held) > (1 if footer is None else footer):
                yield held.popleft()
        if footer is None and held:
            (index, word), *rest = [(n, c) for n, c in enumerate(_tidy(held[0].cells)) if c]
            if _TOTAL.fullmatch(word) and rest and all(readings(cell) for _, cell in rest):
                raise self.error(
                    held[0],
                    index,
                    f"the last row starts with {word!r}, so it may sum up the others. Pass "
                    "skip_footer=1 to leave it out, or skip_footer=0 if it is a sample.",
                )
            yield held[0]

    def _quote_error(self, fault: "_BadQuote") -> FileFormatError:
        quote, delimiter = re.escape(self._layout.quote or "\0"), re.escape(self.delimiter)
        most = csv.field_size_limit()
        sound_cell = re.compile(
            rf" *+({quote}(?:[^{quote}]|{quote}{quote})*+{quote}|(?!{quote})[^{delimiter}\n]*)"
            + delimiter
        )
        cells: list[str] = []
        at = 0
        while (found := sound_cell.match(fault.text, at)) and len(found[1]) <= most:
            cells.append(found[1])
            at = found.end()
        reason = (
            "a quote opens here and is not closed at the end of the cell. Close it, and double "
            "the quotes inside it; or pass quote=None if quotes are ordinary text in this file."
        )
        if "field limit" in fault.reason:
            reason = (
                f"this cell is longer than {most:,} characters. Close its quote if that is open, "
                "or raise the limit with the standard library's csv.field_size_limit()."
            )
        return self.error(Row(fault.line, cells), len(cells), reason)

    def _take_header(self) -> None:
        layout = self._layout
        if layout.names is not None and not layout.header:
            self.names = layout.names
            if layout.header is None and _tidy(self.first[0].cells) == layout.names:
                del self.first[0]
            return
        at = 0 if layout.skip_lines is not None else _title_rows(self.first, self._usual_width)
        above, header, self.first = self.first[at - 1], self.first[at], self.first[at + 1 :]
        self.header_line = header.line
        names = _tidy(header.cells)
        again = next((row for row in self.first if _tidy(row.cells) == names), None)
        if layout.header is None and again and len(names) > 1 and not any(map(readings, names)):
            raise self.error(
                again,
                0,
                f"this line repeats line {header.line}. If that is the header, as in joined "
                "files, delete this one; if the file has no header, pass names=[...].",
            )
        if layout.header is None and (index := _data_in_header(names, self.first)) is not None:
            raise self.error(
                header,
                index,
                f"{names[index][:60]!r} looks like data, not a column's name. If the file has no "
                "header, pass names=[...]; if this line is the header, pass header=True.",
            )
        if layout.names is not None and len(layout.names) != len(names):
            raise self.error(
                header,
                min(len(names), len(layout.names)),
                f"the header has {len(names)} cells, but names has {len(layout.names)}.",
            )
        if at and not _is_title(above, header, names, self.first):
            raise self.error(
                above,
                0,
                "this line could be a title, or the header of one column. Pass "
                f"skip_lines={header.line - 1} for a title; else pass a delimiter= that the file "
                "does not hold.",
            )
        self.names = layout.names or names

    def _check_width(self, row: Row) -> None:
        found, needed = len(row.cells), len(self.names)
        if found == needed:
            return
        if found < needed and not any(self.names[found:]):
            row.cells.extend([""] * (needed - found))
            return
        # Some programs end every row but the header with a delimiter.
        if needed < found == self._usual_width and not any(map(str.strip, row.cells[needed:])):
            return
        source = f"the header on line {self.header_line}" if self.header_line else "names"
        advice = f"Quote cells that hold {self.delimiter!r}" if found > needed else "Complete it"
        raise self.error(
            row,
            min(found, needed),
            f"this row has {found} cell{'s' * (found != 1)}, but {source} has {needed}. {advice}, "
            "or remove the row. If the header or the delimiter was mistaken, pass skip_lines= or "
            "delimiter=.",
        )


class _BadQuote(Exception):
    """The row `text` that starts on `line` could not be split."""

    def __init__(self, line: int, text: str, reason: str) -> None:
        self.line, self.text, self.reason = line, text, reason


def _reader(
    lines: Iterator[str], delimiter: str, quote: str | None, strict: bool
) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _first_lines(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    filled = characters = 0
    for line in lines:
        head.append(line)
        filled += not line.isspace()
        characters += len(line)
        if filled == _LINES_TO_SNIFF or (characters > SURVEY_CHARACTERS and filled > 20):
            break
    return head


def _sniff(head: list[str], layout: Layout) -> str:
    """The delimiter that splits the most rows evenly, best of all from the very first."""

    def merit(delimiter: str) -> tuple[bool, bool, int]:
        widths = []
        try:
            for cells in _reader(iter(head), delimiter, layout.quote, strict=False):
                if any(map(str.strip, cells)):
                    widths.append(len(cells))
        except csv.Error:
            pass  # The reading proper reports it, with its place.
        usual = _usual(widths) if widths else 1
        if usual == 1:
            return False, False, -(not widths or widths[0] == 1)
        named = layout.names is None or len(layout.names) == usual
        return named, set(widths[:2]) == {usual}, widths.count(usual)

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    # A single column must not pass for comma-separated, which would vouch for a decimal point,
    # nor be split where its text has a delimiter.
    return best if merits[best][2] >= 0 else "\t"


def _usual(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width > 1))


def _tidy(cells: list[str]) -> list[str]:
    return [" ".join(cell.split()) for cell in cells]


def _title_rows(rows: list[Row], width: int) -> int:
    """How many rows stand above the header."""
    if width == 1:
        return 0
    rows = rows[:_LINES_TO_SNIFF]
    # A spreadsheet pads a title with empty cells, to the width of the table.
    filled = [[n for n, cell in enumerate(row.cells) if cell.strip()] for row in rows]
    used = {n for each in filled for n in each}
    lone = [len(used) > 1 and each == [min(used)] for each in filled]
    first = lone.index(False) if False in lone else 0
    for at in range(first, len(rows)):
        if len(rows[at].cells) >= width and 2 * len(filled[at]) > len(used):
            # Rows of several cells may be a faulty header, so pass over them only for a sure one.
            names = _tidy(rows[at].cells)
            sure = at > first and not any(map(readings, names))
            return at if sure and _names_numbers(names, rows[at + 1 :]) else first
    return first


def _is_title(row: Row, header: Row, names: list[str], rows: Sequence[Row]) -> bool:
    """Whether `row` cannot be the header of one column of sentences with commas in them."""
    return len(row.cells) > 1 or header.line > row.line + 1 or _names_numbers(names, rows)


def _column(rows: Sequence[Row], index: int) -> list[str]:
    return [row.cells[index].strip() for row in rows[:_LINES_TO_SNIFF] if index < len(row.cells)]


def _names_numbers(names: list[str], rows: Sequence[Row]) -> bool:
    """Whether some name is text that stands above a column of numbers."""
    for index, name in enumerate(names):
        if not is_blank(name) and not readings(name):
            cells = [cell for cell in _column(rows, index) if not is_blank(cell)]
            if cells and all(map(readings, cells)):
                return True
    return False


def _data_in_header(names: list[str], rows: Sequence[Row]) -> int | None:
    """The index of a name that looks like data, unless the row is plainly a header."""
    numbers = [index for index, name in enumerate(names) if readings(name)]
    if _names_numbers(names, rows):
        return None
    if numbers:
        return numbers[0]
    return next((n for n, name in enumerate(names) if name and name in _column(rows, n)), None)
