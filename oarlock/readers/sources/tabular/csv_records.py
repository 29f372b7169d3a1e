"""Where the rows of a CSV file begin and end, and on which lines.

Arrow parses the cells, but it takes a quote that is never closed for a long cell, knows no line
numbers, and cannot tell the spaces around a cell from those within its quotes.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from oarlock.base.text import count_byte, from_utf8, to_utf8
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.readers.sources.tabular.text_columns import is_match

_SPACES = " \t\v\f\0\u00a0\u2009\u202f\u3000\ufeff"
_END = r"(?:\r*\n|\r)"
_PART = 1 << 18
LINE = re.compile(rf"[^\r\n]*{_END}")


class Record(NamedTuple):
    """A row's cells, the line on which it starts, and where it ends in the text."""

    line: int
    cells: list[str]
    end: int


class Block(NamedTuple):
    """Whole rows, in UTF-8.

    Attributes:
        rows: How many, if the block is regular: all its rows are like earlier ones. Else 0.
        is_padded: It is regular, with ASCII spaces around cells.
        cells: The columns of a regular block, if it was parsed to find that out.
    """

    data: bytes
    rows: int = 0
    is_padded: bool = False
    cells: Sequence[pa.Array] = ()


Checks: TypeAlias = list[Callable[[bytes], Block | None]]
"""Each gives some text as a regular block, or None if it cannot tell that it is one."""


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

    def text_cell(self, spaces_are: str) -> str:
        """RE2's pattern of a cell that has quotes only around it, or doubled within those.

        The spaces at its ends are "quoted", "bare" or "anywhere", which includes before a quote.
        """
        d, q, s = map(escaped, (self.delimiter, self.quote or "", self.spaces))
        inside, bare = f"(?:[^{q}]|{q}{q})*", rf"[^{d}{q}\r\n]*"
        if spaces_are == "quoted":
            end = rf"[^{s}{d}{q}\r\n]"
            bare = f"(?:{end}(?:{bare}{end})?)?"
        elif spaces_are == "bare":
            end = f"(?:[^{s}{q}]|{q}{q})"
            inside = f"(?:{end}(?:{inside}{end})?)?"
        pad = " *" if spaces_are == "anywhere" and self.delimiter != " " else ""
        return f"{pad}{q}{inside}{q}{pad}|{bare}" if q else bare

    def is_plain(self, data: bytes, *, spaces_are: str = "anywhere") -> bool:
        """Whether `data` is whole rows of cells that are each a `text_cell`."""
        ends = rf"[{escaped(self.delimiter)}\r\n]"
        return is_match(data, f"(?:(?:{self.text_cell(spaces_are)}){ends})*")

    def matched(self, data: bytes, pattern: str, is_padded: bool) -> Block | None:
        """As a regular block, if RE2's `pattern` of such rows fits."""
        return Block(data, self._count_rows(data), is_padded) if is_match(data, pattern) else None

    def is_bare(self, data: bytes) -> bool:
        """Whether it is whole rows in which Arrow's numbers hide nothing of how they are written.

        No cell has ASCII padding or starts like 007 or 0x1, and quotes are only around cells or
        doubled. That takes a fraction of the time of a pattern.
        """
        if not data.endswith((b"\n", b"\r")):
            return False
        codes = np.frombuffer(data, np.uint8)
        borders = [it for it in f"{self.delimiter}\r\n{self.quote or ''}".encode() if it in data]
        if self.quote and ord(self.quote) in borders:
            quotes = np.flatnonzero(codes == ord(self.quote))
            # The last byte ends a line, so it stands in for the one before the first.
            outside = codes[np.r_[quotes[::2] - 1, quotes[1::2] + 1]]
            if len(quotes) % 2 or not np.isin(outside, borders).all():
                return False
        spaces = [it for it in b" \t" if it in data and it not in borders]
        # Arrays of a whole block's size would be fetched from the system anew each time.
        parts = (codes[at : at + _PART + 2] for at in range(0, len(codes), _PART))
        for part in chain([np.r_[codes[-1:], codes[:2]]], parts):
            is_border = reduce(np.logical_or, (part == each for each in borders))
            before, middle, after = is_border[:-2], part[1:-1], is_border[2:]
            is_padded = before & (middle == ord("0")) & (part[2:] >= ord("0")) & ~after
            if is_padded.any() or any(((middle == it) & (before | after)).any() for it in spaces):
                return False
        return True

    def unpadded(self, data: bytes) -> bytes:
        """Rows that are plain, without the ASCII spaces around their cells."""
        codes = np.frombuffer(data, np.uint8)
        is_space = codes == ord(" ")
        starts, ends = np.flatnonzero(np.diff(is_space, prepend=False)).reshape(-1, 2).T
        is_border = np.isin(np.arange(256), list(f"{self.delimiter}\r\n".encode()))
        # The last byte ends a line, so it stands in for the one before the first.
        is_padding = is_border[codes[starts - 1]] | is_border[codes[ends]]
        if self.quote:
            quotes = np.flatnonzero(codes == ord(self.quote))
            is_padding &= np.searchsorted(quotes, starts) & 1 == 0
        is_space[is_space] = np.repeat(is_padding, ends - starts)
        return bytes(codes[~is_space].data)

    def blocks(
        self, pieces: Iterator[bytes], size: int, checks: Callable[[], Checks] = list
    ) -> Iterator[Block]:
        """The text in blocks of about `size` bytes, up to any BadQuote.

        Args:
            checks: Gives those for the blocks that hold nothing new, as far as is known by then.
        """
        tasks = ((data, checks()) for data in self._cut_by_quotes(pieces, size))
        checked = in_parallel(lambda task: (task[0], self._checked(*task)), tasks)
        for data, block in checked:
            if block is None:
                rest = chain([data], (each for each, _ in checked))
                yield from map(Block, self._cut_by_grammar(rest, size))
                return
            yield block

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

    def _count_rows(self, data: bytes) -> int:
        """The line feeds outside quotes, in rows that are plain."""
        if not self.quote or self.quote.encode() not in data:
            return count_byte(data, b"\n")
        codes = np.frombuffer(data, np.uint8)
        # One search for both, which have lower codes than digits, letters and commas.
        marks = codes[np.flatnonzero(codes <= max(ord(self.quote), ord("\n")))]
        is_inside = np.logical_xor.accumulate(marks == ord(self.quote))
        return int(np.count_nonzero((marks == ord("\n")) & ~is_inside))

    def _cut_by_quotes(self, pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
        """All the text, cut where rows end if it is plain."""
        # The first blocks are small, since nothing is known until they have been parsed.
        held, length, wanted = [b""], 0, size // 64
        for piece in pieces:
            held.append(piece)
            # A CR at the end may be the first half of a line end.
            if (length := length + len(piece)) >= wanted and piece[-1:] not in b"\r":
                end = self._likely_end(data := b"".join(held))
                if end or length > size:
                    yield data[: (end := end or length)]
                held, length, wanted = [data[end:]], length - end, min(size, 3 * wanted // 2 + 1)
        if data := b"".join(held):
            yield data if data.endswith((b"\n", b"\r")) else data + b"\n"

    def _likely_end(self, data: bytes) -> int:
        """In most files, a line end is within a cell if an odd number of quotes comes before it."""
        end, quote = _last_line_end(data, len(data)), (self.quote or "").encode()
        if quote and quote in data:
            quotes = count_byte(data, quote[-1:]) - data.count(quote, end)
            while end and quotes % 2:
                end, later = _last_line_end(data, max(0, data.rfind(quote, 0, end))), end
                quotes -= data.count(quote, end, later)
        return end

    def _checked(self, data: bytes, checks: Checks) -> Block | None:
        """None unless `data` is sure to be whole rows."""
        for check in checks:
            if block := check(data):
                return block
        has_quotes = self.quote and self.quote.encode() in data
        is_whole = data.endswith((b"\n", b"\r")) and (not has_quotes or self.is_plain(data))
        return Block(data) if is_whole else None

    def _cut_by_grammar(self, pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
        """The same for a text with stray quotes, or with a row that is longer than a block."""
        data, wanted = b"", size
        for piece in pieces:
            if len(data := data + piece) >= wanted:
                if end := self._whole_rows(data):
                    yield data[:end]
                elif lines := data[: _last_line_end(data, len(data))]:
                    self._check_first_row(from_utf8(lines), may_go_on=True)
                data, wanted = data[end:], max(size, 2 * (len(data) - end))
        data += b"\n" * (data[-1:] not in b"\r\n")
        while end := self._whole_rows(data):
            yield data[:end]
            data = data[end:]
        if data:
            self._check_first_row(from_utf8(data), may_go_on=False)

    def _whole_rows(self, data: bytes) -> int:
        """The size of some at the start, which need not be all. 0 only if there is none."""
        if (end := self._likely_end(data)) and self._checked(data[:end], []):
            return end
        found = self._records.match(from_utf8(data))
        return len(to_utf8(found[0])) if found else 0

    def _check_first_row(self, text: str, *, may_go_on: bool) -> None:
        at = index = 0
        while found := self._cell.match(text, at):
            at, index = found.end(), index + 1
        if not (may_go_on and self._open.match(text, at)):
            raise BadQuote(index, count_lines(text[:at]))


def count_lines(text: str) -> int:
    """The number of line ends."""
    return len(re.findall(_END, text)) if "\r" in text else text.count("\n")


def escaped(characters: str) -> str:
    """As RE2 takes them, within brackets or not."""
    return "".join(f"\\x{{{ord(each):x}}}" for each in characters)


def _last_line_end(data: bytes, before: int) -> int:
    feed = data.rfind(b"\n", 0, before)
    return max(feed, data.rfind(b"\r", feed + 1, before)) + 1
