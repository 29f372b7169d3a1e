"""The cells of a CSV file below its header, as strings, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oarlock.base.errors import FileFormatError
from oarlock.base.text import count_line_feeds
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.tabular.columns import file_error
from oarlock.readers.sources.tabular.csv_header import (
    DELIMITERS,
    FIRST_ROWS,
    Header,
    Layout,
    first_rows,
    sniff,
)
from oarlock.readers.sources.tabular.csv_records import LINE, BadQuote, Dialect, Record, count_lines
from oarlock.readers.sources.tabular.text_columns import Evidence

BLOCK_CHARACTERS = 1 << 21
_FIRST_CHARACTERS = 1 << 17
_ENOUGH_CHARACTERS = 1 << 16
# With more columns, the pattern of a row outgrows the matcher's memory.
_MOST_MATCHED = 1000


class CsvFile:
    """Making one reads the start of the file.

    Attributes:
        dialect, header: What that start shows.
    """

    def __init__(self, text: TextFile, layout: Layout) -> None:
        self._text, self._start, self._line = text, 0, 1 + (layout.skip_lines or 0)
        head, wanted = "", _FIRST_CHARACTERS
        with closing(text.pieces()) as pieces:
            for piece in chain(pieces, [None]):
                head += "\n" if piece is None else piece
                if piece is not None and (len(head) < wanted or head.endswith("\r")):
                    continue
                self._start, wanted = _after_lines(head, self._line - 1), 2 * len(head)
                body = head[self._start :]
                self.dialect = Dialect(layout.delimiter or sniff(body, layout), layout.quote)
                rows = first_rows(self.dialect, body, self._line)
                if len(rows) == FIRST_ROWS or (len(rows) > 20 and len(body) > _ENOUGH_CHARACTERS):
                    break
            else:
                # These are all the rows there are, unless a quote is left open.
                for _ in self.blocks():
                    pass
        self.header = Header(text.path, rows, layout)
        self._start += self.header.end
        self._line = 1 + count_lines(head[: self._start])

    def blocks(self) -> Iterator[str]:
        """The text of the rows."""
        try:
            yield from self.dialect.blocks(self._pieces(), BLOCK_CHARACTERS)
        except BadQuote:
            self._raise_bad_quote()

    def cells(self, block: str) -> tuple[list[pa.Array], list[int]]:
        """A block's columns, and those of its rows that have too many or too few cells."""
        if (columns := self._parsed(block)) is not None:
            return columns, []
        rows = [row.cells for row in self._records(block, 1)]
        ragged = [at for at, cells in enumerate(rows) if not self.header.fits(cells)]
        for at in ragged:
            # In a footer, it must count as a row that is not empty.
            rows[at] = [" ".join(rows[at])]
        return [
            pa.array([row[at] or None if at < len(row) else None for row in rows], pa.string())
            for at in range(len(self.header.names))
        ], ragged

    def known_rows(self, columns: Sequence[Evidence]) -> str | None:
        """The pattern of a block whose rows are all like those that `columns` have seen."""
        delimiter, quote = self.dialect.delimiter, self.dialect.quote or "\n"
        if len(columns) > _MOST_MATCHED or delimiter not in DELIMITERS or not quote.isascii():
            return None
        d, q = (f"\\x{ord(each):02x}" for each in (delimiter, quote))
        quoted = rf"|{q}(?:[^{q}\r\n]|{q}{q})*{q}" if self.dialect.quote else ""
        cells = [each.known_cells(rf"[^{d}{q}\r\n]*{quoted}") for each in columns]
        # A number in every row rules out empty rows, and a repeated header.
        if None in cells or not any(each.is_numeric and not each.gaps for each in columns):
            return None
        if any(delimiter in each.marks for each in columns):
            return None
        row = d.join(f"(?:{each})" for each in cells)
        return rf"\A(?:{row}\r?\n)*\z"

    def record(self, row: int) -> Record | None:
        """The row of this number, with its line. That takes a reading of all before it."""
        line = self._line
        for block in self.blocks():
            if row < (count := len(self.cells(block)[0][0])):
                return list(self._records(block, line))[row]
            row, line = row - count, line + count_lines(block)
        return None

    def ragged_error(self, record: Record) -> FileFormatError:
        """For a row that has too many or too few cells."""
        header, delimiter = self.header, self.dialect.delimiter
        found, needed = len(record.cells), len(header.names)
        source = f"the header on line {header.line}" if header.line else "names"
        advice = f"Quote cells that hold {delimiter!r}" if found > needed else "Complete it"
        return header.error(
            record,
            min(found, needed),
            f"this row has {found} cell{'s' * (found != 1)}, but {source} has {needed}. {advice}, "
            "or remove the row. If the header or the delimiter was mistaken, pass skip_lines= or "
            "delimiter=.",
        )

    def _pieces(self) -> Iterator[str]:
        start = self._start
        with closing(self._text.pieces()) as pieces:
            for piece in pieces:
                if start < len(piece):
                    yield piece[start:]
                start = max(0, start - len(piece))

    def _records(self, block: str, line: int) -> Iterator[Record]:
        return (row for row in self.dialect.records(block, line) if self.header.is_data(row.cells))

    def _parsed(self, block: str) -> list[pa.Array] | None:
        """The columns as Arrow reads them, or None if that would differ from `_records`."""
        dialect, header = self.dialect, self.header
        needed, width = len(header.names), header.usual_width
        if header.fenced or any(header.names[width:]) or (needed == 1 and "\r\r" in block):
            return None
        if (columns := _read_csv(block, dialect, width, keeps_empty_lines=needed == 1)) is None:
            return None
        if any(space in block for space in dialect.spaces):
            if (trimmed := self._trimmed(block, columns)) is None:
                return None
            columns = trimmed
        if any(cells.null_count < len(cells) for cells in columns[needed:]):
            return None
        if len(header.repeated) == width:
            at, name = header.telling_name
            if pc.starts_with(pc.utf8_ltrim_whitespace(columns[at]), name.split()[0]).true_count:
                return None
        return [*columns, *[pa.nulls(len(columns[0]), pa.string())] * (needed - width)][:needed]

    def _trimmed(self, block: str, columns: list[pa.Array]) -> list[pa.Array] | None:
        """Without the spaces around cells. None if those within quotes cannot be told from them."""
        dialect = self.dialect
        has_quotes = dialect.quote and dialect.quote in block
        if has_quotes and dialect.is_plain(block, spaces_are="quoted"):
            return columns
        trimmed = [pc.utf8_trim(cells, dialect.spaces) for cells in columns]
        if all(map(pa.Array.equals, trimmed, columns)):
            return columns
        if has_quotes and not dialect.is_plain(block, spaces_are="bare"):
            return None
        return [pc.if_else(pc.equal(cells, ""), None, cells) for cells in trimmed]

    def _raise_bad_quote(self) -> NoReturn:
        """Lines are counted only now, in a second reading."""
        line, column = self._line, None
        try:
            for block in self.dialect.blocks(self._pieces(), BLOCK_CHARACTERS):
                line += count_lines(block)
        except BadQuote as fault:
            line, column = line + fault.lines, f"column {fault.index + 1}"
        raise file_error(
            self._text.path,
            line,
            column,
            "a quote opens here and is not closed at the end of the cell. Close it, and double "
            "the quotes inside it; or pass quote=None if quotes are ordinary text in this file.",
        ) from None


def count_matching(block: str, pattern: str | None) -> int:
    """The number of rows if `pattern` fits the block, and else 0. It is quicker than parsing."""
    if pattern is None:
        return 0
    found = pc.match_substring_regex(pa.array([data := block.encode()], pa.binary()), pattern)
    return count_line_feeds(data) if found.true_count else 0


def _read_csv(
    block: str, dialect: Dialect, width: int, keeps_empty_lines: bool
) -> list[pa.Array] | None:
    """None unless every row has `width` cells."""
    if not (dialect.delimiter + (dialect.quote or "")).isascii():
        return None
    # As one block of Arrow's, it needs no second search for the ends of its rows.
    data, names = block.encode(), list(map(str, range(width)))
    try:
        parsed = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pa.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                ignore_empty_lines=not keeps_empty_lines,
            ),
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in parsed]


def _after_lines(text: str, count: int) -> int:
    start = 0
    for _ in range(count):
        if not (found := LINE.match(text, start)):
            return len(text)
        start = found.end()
    return start
