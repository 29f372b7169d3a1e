"""The cells of a CSV file below its header, a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oarlock.base.errors import FileFormatError
from oarlock.base.text import from_utf8, to_utf8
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
from oarlock.readers.sources.tabular.csv_records import (
    LINE,
    BadQuote,
    Block,
    Checks,
    Dialect,
    Record,
    count_lines,
    escaped,
)
from oarlock.readers.sources.tabular.text_columns import (
    KNOWN_GAPS,
    Evidence,
    without_empty,
)

BLOCK_BYTES = 1 << 22
_FIRST_CHARACTERS = 1 << 17
_ENOUGH_CHARACTERS = 1 << 16
# With more columns or characters, the pattern of a row outgrows the matcher's memory.
_MOST_MATCHED, _LONGEST_PATTERN = 1000, 200_000


class CsvFile:
    """Making one reads the start of the file.

    Attributes:
        dialect, header: What that start shows.
    """

    def __init__(self, text: TextFile, layout: Layout) -> None:
        self._text, self._start, self._line = text, 0, 1 + (layout.skip_lines or 0)
        head, wanted = "", _FIRST_CHARACTERS
        with closing(text.utf8()) as pieces:
            for piece in chain(map(from_utf8, pieces), [None]):
                head += "\n" if piece is None else piece
                if piece is not None and (len(head) < wanted or head.endswith("\r")):
                    continue
                start, wanted = _after_lines(head, self._line - 1), 2 * len(head)
                body, self._start = head[start:], len(to_utf8(head[:start]))
                self.dialect = Dialect(layout.delimiter or sniff(body, layout), layout.quote)
                rows = first_rows(self.dialect, body, self._line)
                if len(rows) == FIRST_ROWS or (len(rows) > 20 and len(body) > _ENOUGH_CHARACTERS):
                    break
            else:
                # These are all the rows there are, unless a quote is left open.
                for _ in self.blocks():
                    pass
        self.header = Header(text.path, rows, layout)
        above = head[: start + self.header.end]
        self._start, self._line = len(to_utf8(above)), 1 + count_lines(above)

    def blocks(self, checks: Callable[[], Checks] = list) -> Iterator[Block]:
        """The text of the rows."""
        try:
            yield from self.dialect.blocks(self._pieces(), BLOCK_BYTES, checks)
        except BadQuote:
            self._raise_bad_quote()

    def cut(self, sizes: Iterable[int]) -> Iterator[bytes]:
        """The same again, by the blocks' sizes. It ends early if the file does."""
        pieces, rest = chain(self._pieces(), [b"\n"]), b""
        for size in sizes:
            held, lacking = [], size
            while len(rest) < lacking:
                held.append(rest)
                lacking -= len(rest)
                if (following := next(pieces, None)) is None:
                    return
                rest = following
            yield b"".join([*held, rest[:lacking]])
            rest = rest[lacking:]

    def cells(self, block: bytes) -> tuple[list[pa.Array], list[int]]:
        """A block's columns as strings, and its rows that have too many or too few cells."""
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

    def regular_cells(
        self,
        block: bytes,
        kinds: Mapping[int, pa.DataType],
        mark: str,
        pool: pa.MemoryPool | None = None,
    ) -> list[pa.Array] | None:
        """Some columns of a regular block, as strings or numbers. None if they are not those."""
        options = pa.csv.ConvertOptions(
            check_utf8=False,
            column_types={str(at): kind for at, kind in kinds.items()},
            include_columns=list(map(str, kinds)),
            null_values=list(KNOWN_GAPS),
            decimal_point=mark,
        )
        columns = _read_csv(block, self.dialect, len(self.header.names), options, pool=pool)
        return columns and [without_empty(it) if it.type == pa.string() else it for it in columns]

    def checks(self, columns: Sequence[Evidence], parses: bool) -> Checks:
        """Those for blocks whose rows are all like the ones that `columns` have seen.

        Args:
            parses: The cells are wanted too, so parsing them is the quickest check.
        """
        dialect = self.dialect
        is_usual = dialect.delimiter in DELIMITERS and _is_ascii(dialect)
        # A number in every row rules out empty rows, and a repeated header.
        has_number = any(each.is_numeric and not each.gaps for each in columns)
        if not (is_usual and has_number and len(columns) <= _MOST_MATCHED):
            return []
        checks = self._by_parsing(columns) if parses else []
        text, quote = dialect.text_cell("quoted"), escaped(dialect.quote or "")
        cells = [each.known_cells(text, quote, dialect.delimiter) for each in columns]
        if None in cells or sum(len(each or "") for each in cells) > _LONGEST_PATTERN:
            return checks

        def rows(pad: str) -> str:
            row = escaped(dialect.delimiter).join(f"{pad}(?:{each}){pad}" for each in cells)
            return rf"(?:{row}\r?\n)*"

        pads = "", " *"
        return checks + [
            partial(dialect.matched, pattern=rows(it), is_padded=bool(it)) for it in pads
        ]

    def _by_parsing(self, columns: Sequence[Evidence]) -> Checks:
        known = [found for each in columns if (found := each.known_column())]
        marks = {mark for it in columns if it.is_numeric and not it.is_whole for mark in it.marks}
        # In a file of one column, an empty line is a row.
        if not 1 < len(known) == len(columns) or len(marks) > 1 or self.header.fenced:
            return []
        kinds, mark = dict(enumerate(kind for kind, _ in known)), min(marks, default=".")
        # These cells are kept. The default pool's huge pages are slow to get in a virtual machine.
        dialect, pool = self.dialect, pa.system_memory_pool()

        def check(data: bytes) -> Block | None:
            cells = self.regular_cells(data, kinds, mark, pool) if dialect.is_bare(data) else None
            if not cells or not all(knows(it) for (_, knows), it in zip(known, cells, strict=True)):
                return None
            texts = (each for each in cells if each.type == pa.string())
            is_trimmed = all(each == pc.utf8_trim(each, dialect.spaces) for each in texts)
            return Block(data, len(cells[0]), cells=cells) if is_trimmed else None

        return [check]

    def record(self, row: int) -> Record | None:
        """The row of this number, with its line. That takes a reading of all before it."""
        line = self._line
        for block, *_ in self.blocks():
            if row < (count := len(self.cells(block)[0][0])):
                return list(self._records(block, line))[row]
            row, line = row - count, line + count_lines(from_utf8(block))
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

    def _pieces(self) -> Iterator[bytes]:
        start = self._start
        with closing(self._text.utf8()) as pieces:
            for piece in pieces:
                if start < len(piece):
                    yield piece[start:]
                start = max(0, start - len(piece))

    def _records(self, block: bytes, line: int) -> Iterator[Record]:
        rows = self.dialect.records(from_utf8(block), line)
        return (row for row in rows if self.header.is_data(row.cells))

    def _parsed(self, block: bytes) -> list[pa.Array] | None:
        """The columns as Arrow reads them, or None if that would differ from `_records`."""
        header = self.header
        needed, width = len(header.names), header.usual_width
        if header.fenced or any(header.names[width:]) or (needed == 1 and b"\r\r" in block):
            return None
        if not _is_ascii(self.dialect) or (columns := self._trimmed(block, width)) is None:
            return None
        if any(cells.null_count < len(cells) for cells in columns[needed:]):
            return None
        if len(header.repeated) == width:
            at, name = header.telling_name
            if pc.starts_with(pc.utf8_ltrim_whitespace(columns[at]), name.split()[0]).true_count:
                return None
        return [*columns, *[pa.nulls(len(columns[0]), pa.string())] * (needed - width)][:needed]

    def _trimmed(self, block: bytes, width: int) -> list[pa.Array] | None:
        """Without the spaces around cells. None if those within quotes cannot be told from them."""
        dialect = self.dialect
        has_spaces = any(space.encode() in block for space in dialect.spaces)
        has_quotes = dialect.quote and dialect.quote.encode() in block
        if has_spaces and has_quotes:
            has_spaces = not dialect.is_plain(block, spaces_are="quoted")
            if has_spaces and dialect.delimiter != " " and dialect.is_plain(block):
                block = dialect.unpadded(block)
                has_spaces = not dialect.is_plain(block, spaces_are="quoted")
        options = pa.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(map(str, range(width)), pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        columns = _read_csv(block, dialect, width, options, len(self.header.names) == 1)
        if columns is None or not has_spaces:
            return columns
        trimmed = [pc.utf8_trim(cells, dialect.spaces) for cells in columns]
        if all(map(pa.Array.equals, trimmed, columns)):
            return columns
        if has_quotes and not dialect.is_plain(block, spaces_are="bare"):
            return None
        return list(map(without_empty, trimmed))

    def _raise_bad_quote(self) -> NoReturn:
        """Lines are counted only now, in a second reading."""
        line, column = self._line, None
        try:
            for block in self.dialect.blocks(self._pieces(), BLOCK_BYTES):
                line += count_lines(from_utf8(block.data))
        except BadQuote as fault:
            line, column = line + fault.lines, f"column {fault.index + 1}"
        raise file_error(
            self._text.path,
            line,
            column,
            "a quote opens here and is not closed at the end of the cell. Close it, and double "
            "the quotes inside it; or pass quote=None if quotes are ordinary text in this file.",
        ) from None


def _is_ascii(dialect: Dialect) -> bool:
    return (dialect.delimiter + (dialect.quote or "")).isascii()


def _read_csv(
    data: bytes,
    dialect: Dialect,
    width: int,
    options: pa.csv.ConvertOptions,
    keeps_empty_lines: bool = False,
    pool: pa.MemoryPool | None = None,
) -> list[pa.Array] | None:
    """None unless every row has `width` cells."""
    # As one block of Arrow's, it needs no second search for the ends of its rows.
    names = list(map(str, range(width)))
    try:
        parsed = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pa.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                ignore_empty_lines=not keeps_empty_lines,
            ),
            options,
            pool,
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
