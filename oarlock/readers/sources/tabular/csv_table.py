"""A CSV file as a table. One reading finds its types and its end, and later ones give its rows."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.base.cells import BadCell, readings
from oarlock.base.errors import FileFormatError, OarlockError
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.tabular.csv_file import CsvFile, count_matching
from oarlock.readers.sources.tabular.csv_header import Layout, tidy
from oarlock.readers.sources.tabular.csv_records import Record
from oarlock.readers.sources.tabular.file_table import FileTable
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.readers.sources.tabular.text_columns import Evidence, Notation, read_numbers

_TOTAL = re.compile(r"(grand )?(total[es]?|totaal|sum|summe|somme|gesamt|average|mean):?", re.I)


class _Survey(NamedTuple):
    num_rows: int
    columns: list[Evidence]
    has_empty_rows: bool


class _Scan:
    """Shows a file's rows to the evidence of its columns, but for the last `footer` with values.

    Attributes:
        taken: How many rows have been shown, and so are data.
        filled: How many of those read are not empty.
    """

    def __init__(self, csv: CsvFile, columns: list[Evidence], footer: int) -> None:
        self._csv, self._columns, self._footer = csv, columns, footer
        self.taken = self.filled = self._read = 0
        self._held: deque[pa.RecordBatch] = deque()
        self._last_filled = np.zeros(0, np.int64)
        self._ragged: list[int] = []

    def read_all(self) -> None:
        """Take the rows up to the last with values above the footer."""
        # A block that shows nothing new need not be parsed, unless it may hold the footer.
        known, count = "", 0
        tasks = ((block, self._csv.known_rows(self._columns)) for block in self._csv.blocks())
        for block, found in in_parallel(lambda task: (task[0], count_matching(*task)), tasks):
            if found > self._footer:
                self.take(self._read)
                self.taken = self._read = self._read + count
                self.filled, known, count = self.filled + count, block, found
                continue
            for each in filter(None, (known, block)):
                self._parse(each)
            known, count = "", 0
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

    def _parse(self, block: str) -> None:
        cells, ragged = self._csv.cells(block)
        self._ragged += [self._read + at for at in ragged[:1]]
        filled = self._read + np.flatnonzero(~empty_rows(cells))
        if len(filled) > self._footer:
            self.take(self._read)
        self._held.append(pa.record_batch(cells, names=self._csv.header.names))
        self._last_filled = np.append(self._last_filled, filled)[-self._footer - 1 :]
        self._read, self.filled = self._read + len(cells[0]), self.filled + len(filled)


class CsvTable(FileTable):
    """The rows below the header, less empty lines, the footer, and empty rows at the end."""

    def __init__(self, text: TextFile, layout: Layout, day_first: bool | None = None) -> None:
        super().__init__(text.path, day_first)
        self._text, self._layout = text, layout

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

    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        return self._rows(indices, start, self.num_rows)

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

    def _rows(self, indices: Sequence[int], start: int, end: int) -> Iterator[pa.RecordBatch]:
        csv, first = self._csv, 0
        for cells, _ in in_parallel(csv.cells, csv.blocks()):
            batch = pa.record_batch(cells, names=csv.header.names)
            if len(part := batch[max(0, start - first) : end - first]):
                yield part.select(indices)
            if (first := first + len(batch)) >= end:
                return
        raise self._changed()

    def _surveyed(self) -> _Survey:
        csv, skip_footer = self._csv, self._layout.skip_footer
        columns = [Evidence(self._layout.decimal, self.day_first) for _ in csv.header.names]
        footer = 1 if skip_footer is None else skip_footer
        scan = _Scan(csv, columns, footer)
        scan.read_all()
        if skip_footer is None and scan.filled:
            row, cells = scan.last_row()
            if not self._is_total(cells, row, scan.taken, columns):
                scan.take(row + 1)
                footer = 0
        if not scan.taken:
            raise FileFormatError(f"{self.name} has a header, but no rows below it.")
        return _Survey(scan.taken, columns, scan.filled - footer < scan.taken)

    def _notation(self, columns: list[Evidence], forced: Mapping[int, pa.DataType]) -> Notation:
        if self._layout.decimal:
            return Notation(self._layout.decimal)
        numeric = (
            column
            for at, column in enumerate(columns)
            if (forced[at] in (pa.int64(), pa.float64()) if at in forced else column.is_numeric)
        )
        return Notation.of(numeric, expects_point=self._csv.dialect.delimiter == ",")

    def _is_total(self, cells: list[str], row: int, above: int, columns: list[Evidence]) -> bool:
        """Whether the last row sums up those `above`. If it only says so, that is an error."""
        totals = {at: cell for at, cell in enumerate(tidy(cells)) if cell}
        word = totals.pop(index := min(totals, default=0), "")
        if not (_TOTAL.fullmatch(word) and totals and all(map(readings, totals.values()))):
            return False
        if above > 1 and self._adds_up(totals, above, self._notation(columns, {})):
            return True
        raise self._csv.header.error(
            self._record(row),
            index,
            f"the last row starts with {word!r}, so it may sum up the others. Pass skip_footer=1 "
            "to leave it out, or skip_footer=0 if it is a sample.",
        )

    def _adds_up(self, totals: dict[int, str], rows: int, notation: Notation) -> bool:
        """Whether each is the sum of its column, to the digits that it shows."""
        sums = np.zeros(len(totals))
        try:
            for batch in self._rows(list(totals), 0, rows):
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
