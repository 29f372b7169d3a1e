"""Where the rows of a CSV file begin and end, and on which lines.

Arrow parses the cells, but it takes a quote that is never closed for a long cell, knows no line
numbers, and cannot tell the spaces around a cell from those within its quotes.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_SPACES = " \t\v\f\0\u00a0\u2009\u202f\u3000\ufeff"
_END = r"(?:\r*\n|\r)"
LINE = re.compile(rf"[^\r\n]*{_END}")


class Record(NamedTuple):
    """A row's cells, the line on which it starts, and where it ends in the text."""

    line: int
    cells: list[str]
    end: int


class BadQuote(Exception):
    """The quote of a row's cell is not closed.

    Attributes:
        index: The cell's.
        lines: How many of the row's lines are above it.
    """

    def __init__(self, index: int, lines: int) -> None:
        self.index, self.lines = index, lines


class Dialect:
    """The grammar of a file with this delimiter and quote."""

    def __init__(self, delimiter: str, quote: str | None) -> None:
        self.delimiter, self.quote = delimiter, quote
        self.spaces = _SPACES.replace(delimiter, "")
        d, q = re.escape(delimiter), re.escape(quote) if quote else r"\ud800"
        # Files that were joined end to end keep their byte-order marks.
        before, inside = "[ \ufeff]*+", rf"(?:[^{q}]++|{q}{q})*+"
        after = "" if delimiter == " " else " *+"
        cell = rf"{before}(?:{q}({inside}){q}{after}|(?!{q})([^{d}\r\n]*+))"
        self._cell = re.compile(rf"{cell}(?:({d})|{_END})")
        self._open = re.compile(rf"{before}{q}{inside}\Z")
        cell = rf"{before}(?:{q}{inside}{q}{after}|(?!{q})[^{d}\r\n]*+)"
        # Cells without a quote are passed over in one go.
        record = rf"[^{q}\r\n]*+{_END}|(?:[^{q}\r\n]*{d}|{cell}{d})*+{cell}{_END}"
        self._records = re.compile(rf"(?:{record})*+")

    def is_plain(self, text: str, *, spaces_are: str = "anywhere") -> bool:
        """Whether `text` is whole rows, whose quotes all stand at the very ends of cells.

        The spaces at the ends of cells may also be asked to be all "quoted", or all "bare".
        """
        d, q, s = (
            "".join(f"\\x{{{ord(it):x}}}" for it in each)
            for each in (self.delimiter, self.quote or "", self.spaces)
        )
        inside, bare = f"(?:[^{q}]|{q}{q})*", rf"[^{d}{q}\r\n]*"
        if spaces_are == "quoted":
            end = rf"[^{s}{d}{q}\r\n]"
            bare = f"(?:{end}(?:{bare}{end})?)?"
        elif spaces_are == "bare":
            end = f"(?:[^{s}{q}]|{q}{q})"
            inside = f"(?:{end}(?:{inside}{end})?)?"
        pattern = rf"\A(?:(?:{q}{inside}{q}|{bare})[{d}\r\n])*\z"
        return bool(pc.match_substring_regex(pa.array([text]), pattern).true_count)

    def blocks(self, pieces: Iterator[str], size: int) -> Iterator[str]:
        """The text in blocks of whole rows, of about `size` characters, up to any BadQuote."""
        held, length, wanted = [""], 0, size
        for piece in pieces:
            held.append(piece)
            # A CR at the end may be the first half of a line end.
            if (length := length + len(piece)) >= wanted and piece[-1:] not in "\r":
                text = "".join(held)
                if end := self._whole_rows(text):
                    yield text[:end]
                elif lines := text[: _last_line_end(text)]:
                    self._check_first_row(lines, may_go_on=True)
                held, length = [text[end:]], len(text) - end
                wanted = max(size, 2 * length)
        if text := "".join(held):
            text += "" if text.endswith(("\n", "\r")) else "\n"
            if end := self._whole_rows(text):
                yield text[:end]
            if end < len(text):
                self._check_first_row(text[end:], may_go_on=False)

    def records(self, text: str, line: int = 1) -> Iterator[Record]:
        """The rows of a text that starts on that `line`, up to any that is not whole."""
        at = start = 0
        cells: list[str] = []
        match, spaces, quote = self._cell.match, self.spaces, self.quote or ""
        while found := match(text, at):
            quoted, plain, delimiter = found.groups()
            cell = plain.strip(spaces) if quoted is None else quoted.replace(quote * 2, quote)
            cells.append(cell)
            at = found.end()
            if delimiter is None:
                yield Record(line, cells, at)
                line, cells, start = line + count_lines(text[start:at]), [], at

    def _whole_rows(self, text: str) -> int:
        end = _last_line_end(text)
        if not self.quote or self.quote not in text:
            return end
        # In most files, a line end is within a cell if an odd number of quotes comes before it.
        if text.count(self.quote, 0, end) % 2:
            end = _last_line_end(text[: text.rfind(self.quote, 0, end)])
        if end and self.is_plain(text[:end]):
            return end
        found = self._records.match(text)
        return found.end() if found else 0

    def _check_first_row(self, text: str, *, may_go_on: bool) -> None:
        at = index = 0
        while found := self._cell.match(text, at):
            at, index = found.end(), index + 1
        if not (may_go_on and self._open.match(text, at)):
            raise BadQuote(index, count_lines(text[:at]))


def count_lines(text: str) -> int:
    """The number of line ends."""
    return len(re.findall(_END, text)) if "\r" in text else text.count("\n")


def _last_line_end(text: str) -> int:
    feed = text.rfind("\n")
    return max(feed, text.rfind("\r", feed + 1)) + 1
