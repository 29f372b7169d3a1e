"""A JSON Lines file as a table. One reading finds its keys and their types."""

import json
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from oarlock.base.cells import BadCell, is_blank
from oarlock.base.checks import describe
from oarlock.base.errors import FileFormatError
from oarlock.base.names import find_name
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.tabular.columns import file_error
from oarlock.readers.sources.tabular.csv_header import is_fence
from oarlock.readers.sources.tabular.file_table import FileTable

BLOCK_CHARACTERS = 1 << 20

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


class _Record(NamedTuple):
    line: int
    characters: int
    values: dict[str, Any]


class _Key:
    """What the values of one key have shown of its type.

    Attributes:
        count: How many are not missing.
    """

    def __init__(self) -> None:
        self.count = self._blanks = 0
        self._kinds: set[type] = set()
        self._type: pa.DataType | None = pa.null()

    @property
    def type(self) -> pa.DataType:
        """Values that no one Arrow type holds are kept as their JSON text."""
        if self._type is None or (self._blanks and not self._kinds <= {int, float, bool}):
            return pa.string()
        return pa.string() if self._blanks and not self._kinds else self._type

    @property
    def is_nested(self) -> bool:
        return bool(self._kinds & {list, dict})

    def add(self, values: list[Any]) -> None:
        values = [each for each in values if not _is_absent(each)]
        real = [each for each in values if type(each) is not str or not is_blank(each.strip())]
        self.count, self._blanks = self.count + len(real), self._blanks + len(values) - len(real)
        self._kinds |= set(map(type, real))
        if len(self._kinds) > 1 and self._kinds != {int, float}:
            self._type = None
        if self._type is not None:
            try:
                found = pa.string() if str in self._kinds else pa.array(real).type
                both = [pa.schema({"": kind}) for kind in (self._type, found)]
                self._type = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except _UNFIT:
                self._type = None


class JsonTable(FileTable):
    """A column for each key of any line, and for each of the `expected` ones."""

    def __init__(
        self, text: TextFile, day_first: bool | None = None, expected: Sequence[str] = ()
    ) -> None:
        super().__init__(text.path, day_first)
        self._text, self._expected = text, expected

    @property
    def names(self) -> list[str]:
        return list(self._keys)

    @property
    def num_rows(self) -> int:
        return self._once("survey", self._surveyed)[0]

    def stored(self, indices: Sequence[int], start: int = 0) -> Iterator[pa.RecordBatch]:
        return self.with_json(indices, start, ())

    def with_json(
        self, indices: Sequence[int], start: int, as_json: Sequence[int]
    ) -> Iterator[pa.RecordBatch]:
        """As `stored`, with the JSON text of every value in the columns `as_json`."""
        names, kinds = self.names, [self.stored_type(at) for at in indices]
        for rows in self._blocks(start):
            arrays = []
            for at, kind in zip(indices, kinds, strict=True):
                values = [row.get(names[at]) for row in rows]
                if at in as_json:
                    values = [None if each is None else json.dumps(each) for each in values]
                arrays.append(self._array(values, pa.string() if at in as_json else kind))
            # The extra column carries the number of rows, should no other be asked for.
            labels = [names[at] for at in indices]
            batch = pa.record_batch([*arrays, pa.nulls(len(rows))], names=[*labels, ""])
            yield batch.select(range(len(arrays)))

    def stored_type(self, at: int) -> pa.DataType:
        return list(self._keys.values())[at].type

    def is_nested(self, at: int) -> bool:
        """Whether the column in that position holds a list or an object."""
        return list(self._keys.values())[at].is_nested

    def has_gaps(self, at: int) -> bool:
        return list(self._keys.values())[at].count < self.num_rows

    def place(self, row: int, at: int | None) -> str:
        with closing(self._records()) as records:
            if (record := next(islice(records, row, None), None)) is None:
                raise self._changed()
        key = "" if at is None else f", key {self.names[at]!r}"
        return f"{self.name}, line {record.line}{key}"

    @property
    def _keys(self) -> dict[str, _Key]:
        return self._once("survey", self._surveyed)[1]

    def _surveyed(self) -> tuple[int, dict[str, _Key]]:
        count, keys = 0, dict[str, _Key]()
        for rows in self._blocks(0):
            count += len(rows)
            for name in dict.fromkeys(name for row in rows for name in row):
                keys.setdefault(name, _Key()).add([row.get(name) for row in rows])
        if not count:
            raise FileFormatError(f"{self.name} has no rows.")
        return count, keys | {name: _Key() for name in self._expected if not find_name(name, keys)}

    def _array(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        if kind == pa.string():
            values = [_text(each) for each in values]
        else:
            values = [None if _is_absent(each) or type(each) is str else each for each in values]
        if kind == pa.float64():
            values = [each and float(each) for each in values]
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError:
            # JSON can spell half of a surrogate pair, as in a text that was cut short.
            halves = (each and each.encode("utf-16", "surrogatepass") for each in values)
            return pa.array([each and each.decode("utf-16", "replace") for each in halves], kind)
        except _UNFIT:
            raise self._changed() from None

    def _blocks(self, start: int) -> Iterator[list[dict[str, Any]]]:
        rows, characters = [], 0
        with closing(self._records()) as records:
            for record in islice(records, start, None):
                rows.append(record.values)
                if (characters := characters + record.characters) >= BLOCK_CHARACTERS:
                    yield rows
                    rows, characters = [], 0
        if rows:
            yield rows

    def _records(self) -> Generator[_Record, None, None]:
        decode = json.JSONDecoder(object_pairs_hook=_object, strict=False).decode
        file, advice = self.file, "Each line must be one whole JSON object."
        with closing(self._text.lines()) as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip() or is_fence([line.strip()]):
                    continue
                try:
                    values = decode(line)
                except json.JSONDecodeError as error:
                    reason = f"this is not JSON ({error.msg.removesuffix(' at')}). {advice}"
                    raise file_error(file, number, f"column {error.colno}", reason) from None
                except BadCell as fault:
                    raise file_error(file, number, None, fault) from None
                except (RecursionError, ValueError):
                    reason = "this is nested too deeply, or has a number of thousands of digits."
                    raise file_error(file, number, None, reason) from None
                if not isinstance(values, dict):
                    reason = f"found {describe(values)}. {advice}"
                    raise file_error(file, number, "column 1", reason)
                yield _Record(number, len(line), values)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadCell(f"the key {key!r} comes twice in one object. Rename or remove one.")
    return values


def _is_absent(value: object) -> bool:
    return value is None or (type(value) is float and math.isnan(value))


def _text(value: object) -> str | None:
    if isinstance(value, str):
        return value or None
    return None if _is_absent(value) else json.dumps(value)
