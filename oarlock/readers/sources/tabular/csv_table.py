"""A CSV file as a table. One reading finds its types and its end, and later ones give its rows."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.base.cells import BadCell, readings
from oarlock.base.errors import FileFormatError, OarlockError
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.tabular.csv_file import CsvFile
from oarlock.readers.sources.tabular.csv_header import Layout, tidy
from oarlock.readers.sources.tabular.csv_records import Record
from oarlock.readers.sources.tabular.file_table import FileTable
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.readers.sources.tabular.table import Kinds
from oarlock.readers.sources.tabular.text_columns import Evidence, Notation, read_numbers

_TOTAL = re.compile(r"(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|average|mean):?", re.I)


class _Extent(NamedTuple):
    """What the first reading has found of a block."""

    size: int
    rows: int
    is_regular: bool
    is_padded: bool


class _Survey(NamedTuple):
    num_rows: int
    columns: list[Evidence]
    has_empty_rows: bool
    extents: list[_Extent]
    kept: dict[int, Sequence[pa.Array]]


class _Scan:
    """Shows a file's rows to the evidence of its columns, but for the last `footer` with values.

    Attributes:
        taken: How many rows have been shown, and so are data.
        filled: How many of those read are not empty.
        extents: Those of the blocks read.
        kept: The columns of some of them by number, unless those outgrew `room` bytes.
    """

    def __init__(self, csv: CsvFile, columns: list[Evidence], footer: int, room: int) -> None:
        self._csv, self._columns, self._footer, self._room = csv, columns, footer, room
        self.kept: dict[int, Sequence[pa.Array]] = {}
        self.taken = self.filled = self._read = 0
        self._held: deque[pa.RecordBatch] = deque()
        self._last_filled = np.zeros(0, np.int64)
        self._ragged: list[int] = []
        self.extents: list[_Extent] = []

    def read_all(self) -> None:
        """Take the rows up to the last with values above the footer."""
        # A block that shows nothing new need not be parsed, unless it may hold the footer.
        known, count = b"", 0
        for block in self._csv.blocks(lambda: self._csv.checks(self._columns, self._room > 0)):
            data, rows = block.data, block.rows
            if block.cells:
                self.kept[len(self.extents)] = block.cells
                self._room -= sum(each.nbytes for each in block.cells)
                if self._room <= 0:
                    self.kept.clear()
            if rows > self._footer:
                self.take(self._read)
                self.taken = self._read = self._read + count
                self.filled, known, count = self.filled + count, data, rows
            else:
                if known:
                    self._parse(known)
                known, count, rows = b"", 0, self._parse(data)
            self.extents.append(_Extent(len(data), rows, block.rows > 0, block.is_padded))
        if known:
            self._parse(known)
        if self.filled > self._footer:
            self.take(int(self._last_filled[0]) + 1)

    def take(self, end: int) -> None:
        """Count the rows before `end` as data."""
        if self._ragged and self._ragged[0] < end and (row := self._csv.record(self._ragged[0])):
            raise self._csv.ragged_error(row)
        while (lacking := end - self.taken) > 0:
            if len(batch := self._held.popleft()) > lacking:
                self._held.appendleft(batch[lacking:])
            for evidence, cells in zip(self._columns, batch[:lacking].columns, strict=True):
                evidence.add(cells)
            self.taken += min(lacking, len(batch))

    def last_row(self) -> tuple[int, list[str]]:
        """The number and the cells of the last one with values, which has not been taken."""
        row = int(self._last_filled[-1])
        last = pa.Table.from_batches(self._held).slice(row - self.taken, 1)
        return row, [each[0].as_py() or "" for each in last.columns]

    def _parse(self, block: bytes) -> int:
        """Gives the number of its rows."""
        cells, ragged = self._csv.cells(block)
        self._ragged += [self._read + at for at in ragged[:1]]
        filled = self._read + np.flatnonzero(~empty_rows(cells))
        if len(filled) > self._footer:
            self.take(self._read)
        self._held.append(pa.record_batch(cells, names=self._csv.header.names))
        self._last_filled = np.append(self._last_filled, filled)[-self._footer - 1 :]
        self._read, self.filled = self._read + len(cells[0]), self.filled + len(filled)
        return len(cells[0])


class CsvTable(FileTable):
    """The rows below the header, less empty lines, the footer, and empty rows at the end."""

    has_notation = True

    def __init__(self, text: TextFile, layout: Layout, day_first: bool | None = None) -> None:
        super().__init__(text.path, day_first)
        self._text, self._layout, self._room = text, layout, 0

    @property
    def names(self) -> list[str]:
        return self._csv.header.names

    @property
    def num_rows(self) -> int:
        return self._survey.num_rows

    @property
    def has_index(self) -> bool:
        """Whether the first column has no name and numbers the rows."""
        return self._csv.header.has_index

    @property
    def has_empty_rows(self) -> bool:
        """Whether some row has no value at all."""
        return self._survey.has_empty_rows

    def keep(self, size: int) -> None:
        self._room = size
        if not size:
            self._survey.kept.clear()

    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        return self._rows(self._survey, indices, range(start, self.num_rows))

    def parsed(
        self, indices: Sequence[int], start: int, kinds: Kinds, notation: Notation
    ) -> Iterator[pa.RecordBatch]:
        survey = self._survey
        numbers = {
            at: kind
            for at, kind in kinds.items()
            if kind in (pa.int64(), pa.float64()) and survey.columns[at].is_numeric
            if not notation.doubtful or survey.columns[at].is_whole
        }
        rows = range(start, survey.num_rows)
        return self._rows(survey, indices, rows, numbers, notation.mark or ".")

    def stored_type(self, at: int) -> pa.DataType:
        return pa.string()

    def has_gaps(self, at: int) -> bool:
        return self._survey.columns[at].gaps

    def notation(self, forced: Mapping[int, pa.DataType]) -> Notation:
        return self._notation(self._survey.columns, forced)

    def type_at(self, at: int, notation: Notation) -> pa.DataType:
        return self._survey.columns[at].type(notation.mark)

    def place(self, row: int, at: int | None) -> str:
        return self._csv.header.place(self._record(row), at)

    def _may_group(self, at: int) -> bool:
        is_in_doubt = "." in self.notation({at: pa.float64()}).doubtful
        return self.notation({}).mark == "," or (is_in_doubt and self._survey.columns[at].dotted)

    def _date_forms(self, at: int) -> list[str]:
        column = self._survey.columns[at]
        return column.date_forms if column.has_values else []

    def _repeated(self, first: int, second: int) -> OarlockError:
        header = self._csv.header
        return header.error(
            Record(header.line, [], 0),
            second,
            f"column {first + 1} has the same name. Rename one, or name all columns with "
            "names=[...] and header=True.",
        )

    @property
    def _csv(self) -> CsvFile:
        return self._once("start", lambda: CsvFile(self._text, self._layout))

    @property
    def _survey(self) -> _Survey:
        return self._once("survey", self._surveyed)

    def _record(self, row: int) -> Record:
        if (record := self._csv.record(row)) is None:
            raise self._changed()
        return record

    def _rows(
        self,
        survey: _Survey | _Scan,
        indices: Sequence[int],
        rows: range,
        numbers: Kinds | None = None,
        mark: str = ".",
    ) -> Iterator[pa.RecordBatch]:
        """Arrow reads `numbers` as such in the regular blocks. All else is strings."""
        csv, own = self._csv, list(dict.fromkeys(indices)) or [0]
        kinds = {at: (numbers or {}).get(at, pa.string()) for at in own}
        names, places = [csv.header.names[at] for at in own], list(map(own.index, indices))

        extents, types = survey.extents, list(kinds.values())
        kept = {number: [cells[at] for at in own] for number, cells in survey.kept.items()}
        kept = {number: it for number, it in kept.items() if [one.type for one in it] == types}

        def parse(task: tuple[int, bytes, _Extent, int]) -> pa.RecordBatch:
            number, data, extent, end = task
            if (columns := kept.get(number)) is None:
                data = csv.dialect.unpadded(data) if extent.is_padded else data
                columns = csv.regular_cells(data, kinds, mark) if extent.is_regular else None
                columns = columns or list(map(csv.cells(data)[0].__getitem__, own))
            if len(columns[0]) != extent.rows:
                raise self._changed()
            first = end - extent.rows
            batch = pa.record_batch(columns, names=names).select(places)
            return batch[max(0, rows.start - first) : rows.stop - first]

        needed = 1 + max(set(range(len(extents))) - kept.keys(), default=-1)
        blocks = chain(csv.cut(it.size for it in extents[:needed]), repeat(b""))
        ends = accumulate(it.rows for it in extents)
        tasks = (
            (number, data, extent, end)
            for number, (extent, end, data) in enumerate(zip(extents, ends, blocks, strict=False))
            if max(rows.start, end - extent.rows) < min(rows.stop, end)
        )
        count = 0
        for batch in in_parallel(parse, tasks):
            count += len(batch)
            yield batch
        if count < len(rows):
            raise self._changed()

    def _surveyed(self) -> _Survey:
        csv, skip_footer = self._csv, self._layout.skip_footer
        columns = [Evidence(self._layout.decimal, self.day_first) for _ in csv.header.names]
        footer = 1 if skip_footer is None else skip_footer
        scan = _Scan(csv, columns, footer, self._room)
        scan.read_all()
        if skip_footer is None and scan.filled:
            row, cells = scan.last_row()
            if not self._is_total(cells, row, scan, columns):
                scan.take(row + 1)
                footer = 0
        if not scan.taken:
            raise FileFormatError(f"{self.name} has a header, but no rows below it.")
        has_empty_rows = scan.filled - footer < scan.taken
        return _Survey(scan.taken, columns, has_empty_rows, scan.extents, scan.kept)

    def _notation(self, columns: list[Evidence], forced: Mapping[int, pa.DataType]) -> Notation:
        if self._layout.decimal:
            return Notation(self._layout.decimal)
        numeric = (
            column
            for at, column in enumerate(columns)
            if (forced[at] in (pa.int64(), pa.float64()) if at in forced else column.is_numeric)
        )
        return Notation.of(numeric, expects_point=self._csv.dialect.delimiter == ",")

    def _is_total(self, cells: list[str], row: int, scan: _Scan, columns: list[Evidence]) -> bool:
        """Whether the last row sums up those taken. If it only says so, that is an error."""
        totals = {at: cell for at, cell in enumerate(tidy(cells)) if cell}
        word = totals.pop(index := min(totals, default=0), "")
        if not (_TOTAL.fullmatch(word) and totals and all(map(readings, totals.values()))):
            return False
        if scan.taken > 1 and self._adds_up(totals, scan, self._notation(columns, {})):
            return True
        raise self._csv.header.error(
            self._record(row),
            index,
            f"the last row starts with {word!r}, so it may sum up the others. Pass skip_footer=1 "
            "to leave it out, or skip_footer=0 if it is a sample.",
        )

    def _adds_up(self, totals: dict[int, str], scan: _Scan, notation: Notation) -> bool:
        """Whether each is the sum of its column, to the digits that it shows."""
        sums = np.zeros(len(totals))
        try:
            for batch in self._rows(scan, list(totals), range(scan.taken)):
                numbers = (read_numbers(each, notation, pa.float64(), "") for each in batch.columns)
                sums += [pc.sum(each, min_count=0).as_py() for each in numbers]
        except BadCell:
            return False
        shown = [readings(cell).get(notation.mark or ".") for cell in totals.values()]
        return any(sums) and all(map(_rounds_to, sums, shown))


def empty_rows(columns: Sequence[pa.Array]) -> NDArray[np.bool_]:
    """For each row, whether all its cells are null."""
    if not all(cells.null_count for cells in columns):
        return np.zeros(len(columns[0]), bool)
    return np.asarray(reduce(pc.and_, (cells.is_null() for cells in columns)))


def _rounds_to(total: float, shown: str | None) -> bool:
    if shown is None:
        return False
    digit = 10.0 ** min(0, int(Decimal(shown).as_tuple().exponent))
    return abs(float(shown) - total) <= digit / 2 + 1e-9 * abs(total)
