"""A JSON Lines file as a table. One reading finds its keys and their types.

Arrow parses the blocks whose lines are flat objects with one type under each key. It has no way to
mix types, and no line numbers, so Python parses the others.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from oarlock.base.cells import BadCell, is_blank
from oarlock.base.checks import describe
from oarlock.base.errors import FileFormatError
from oarlock.base.names import find_name, namesakes
from oarlock.base.text import count_byte, from_utf8
from oarlock.readers.sources.lines import TextFile, split_lines
from oarlock.readers.sources.tabular.columns import file_error
from oarlock.readers.sources.tabular.csv_header import is_fence
from oarlock.readers.sources.tabular.file_table import FileTable
from oarlock.readers.sources.tabular.parallel import in_parallel
from oarlock.readers.sources.tabular.text_columns import (
    is_match,
    without_blanks,
    without_empty,
    without_nan,
)

BLOCK_BYTES = 1 << 22

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)
_PYTHON_TYPES = {pa.string(): str, pa.int64(): int, pa.float64(): float, pa.bool_(): bool}
# Not half a surrogate pair, nor a whole number beyond 64 bits, which Arrow would round, nor -0.
_STRING = r'"(?:[^"\\\n]|\\[^u]|\\u(?i:[^d]|d[0-7]|d[89ab]..\\ud[c-f]))*"'
_NUMBER = r"(?:0|-?[1-9][0-9]{0,17}|-0\.[0-9]+)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_VALUE = rf"{_STRING}|{_NUMBER}|true|false|null|NaN|\[ *(?:{_NUMBER}(?: *, *{_NUMBER})* *)?\]"
_PAIR = f" *{_STRING} *: *(?:{_VALUE}) *"
_FLAT_LINES = rf"(?:(?: *\{{{_PAIR}(?:,{_PAIR})*\}})?[ \r]*\n)*"


class _Block(NamedTuple):
    """Whole lines in UTF-8, and the number of the first."""

    line: int
    data: bytes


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
        self._count(set(map(type, real)), len(real), len(values) - len(real))
        if self._type is not None:
            try:
                self._unify(pa.string() if str in self._kinds else _type_of(real))
            except _UNFIT:
                self._type = None

    def add_array(self, values: pa.Array) -> None:
        """The same for what Arrow has parsed, which takes some strings for dates."""
        kind = pa.string() if pa.types.is_timestamp(values.type) else values.type
        real = without_blanks(values) if values.type == pa.string() else values
        count, python = len(real) - real.null_count, _PYTHON_TYPES.get(kind, list)
        self._count({python} if count else set(), count, real.null_count - values.null_count)
        if count and self._type is not None:
            self._unify(kind)

    def _count(self, kinds: set[Any], real: int, blanks: int) -> None:
        self.count, self._blanks = self.count + real, self._blanks + blanks
        self._kinds |= kinds
        if len(self._kinds) > 1 and self._kinds != {int, float}:
            self._type = None

    def _unify(self, found: pa.DataType) -> None:
        both = [pa.schema({"": kind}) for kind in (self._type, found)]
        try:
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
        labels = [names[at] for at in indices]
        schema = pa.schema(dict(zip(labels, kinds, strict=True)))

        def parse(block: _Block) -> pa.RecordBatch:
            if labels and not as_json and (found := _flat(block.data, schema)) is not None:
                return found.select(labels)
            rows, arrays = [values for _, values in self._records(block)], []
            for at, kind in zip(indices, kinds, strict=True):
                values = [row.get(names[at]) for row in rows]
                if at in as_json:
                    values = [None if each is None else json.dumps(each) for each in values]
                arrays.append(self._array(values, pa.string() if at in as_json else kind))
            # The extra column carries the number of rows, should no other be asked for.
            batch = pa.record_batch([*arrays, pa.nulls(len(rows))], names=[*labels, ""])
            return batch.select(range(len(arrays)))

        for batch in in_parallel(parse, self._blocks()):
            if start < len(batch):
                yield batch[start:]
            start = max(0, start - len(batch))

    def stored_type(self, at: int) -> pa.DataType:
        return list(self._keys.values())[at].type

    def is_nested(self, at: int) -> bool:
        """Whether the column in that position holds a list or an object."""
        return list(self._keys.values())[at].is_nested

    def has_gaps(self, at: int) -> bool:
        return list(self._keys.values())[at].count < self.num_rows

    def types_for(self, wanted: Mapping[str, type]) -> dict[str, type]:
        # The lines with the other spelling would count as empty, but not so as dicts.
        keys, others = self._keys, self._once("namesakes", lambda: namesakes(self.names))
        for name in map(self.find, filter(self.has, wanted)):
            for other in others[name]:
                if 0 < keys[other].count <= self.num_rows - keys[name].count:
                    raise FileFormatError(
                        f"{self.name} has the key {name!r} in some lines and {other!r} in others. "
                        "Spell them alike, or rename one if they differ."
                    )
        return super().types_for(wanted)

    def place(self, row: int, at: int | None) -> str:
        key = "" if at is None else f", key {self.names[at]!r}"
        with closing(self._blocks()) as blocks:
            for number, (line, _) in enumerate(chain.from_iterable(map(self._records, blocks))):
                if number == row:
                    return f"{self.name}, line {line}{key}"
        raise self._changed()

    @property
    def _keys(self) -> dict[str, _Key]:
        return self._once("survey", self._surveyed)[1]

    def _surveyed(self) -> tuple[int, dict[str, _Key]]:
        count, keys = 0, dict[str, _Key]()
        for block, found in in_parallel(lambda it: (it, _flat(it.data, None)), self._blocks()):
            if found is not None:
                count += len(found)
                for name, values in zip(found.schema.names, found.columns, strict=True):
                    keys.setdefault(name, _Key()).add_array(values)
                continue
            count += len(rows := [values for _, values in self._records(block)])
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
        item = kind
        while pa.types.is_list(item):
            item = item.value_type
        if item == pa.float64():
            with suppress(*_UNFIT):
                return pa.array(values, kind)
            values = _with_ints_as(float, values)
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError:
            # JSON can spell half of a surrogate pair, as in a text that was cut short.
            halves = (each and each.encode("utf-16", "surrogatepass") for each in values)
            return pa.array([each and each.decode("utf-16", "replace") for each in halves], kind)
        except _UNFIT:
            raise self._changed() from None

    def _blocks(self) -> Generator[_Block, None, None]:
        line, held, size = 1, list[bytes](), 0
        with closing(self._text.utf8()) as pieces:
            for piece in pieces:
                held.append(piece)
                if (size := size + len(piece)) < BLOCK_BYTES:
                    continue
                # As in any text file, CR ends lines only where LF does not.
                is_old = b"\r" in piece[:-1] and not any(b"\n" in each for each in held)
                end = b"\r" if is_old else b"\n"
                held[-1], found, rest = piece.rpartition(end)
                if not found:
                    held[-1] = piece
                    continue
                yield _Block(line, data := b"".join([*held, end]))
                line, held, size = line + count_byte(data, end), [rest], len(rest)
        if size:
            yield _Block(line, b"".join([*held, b"\n"]))

    def _records(self, block: _Block) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each object, after the number of its line."""
        decode = json.JSONDecoder(object_pairs_hook=_object, strict=False).decode
        file, advice = self.file, "Each line must be one whole JSON object."
        for number, line in enumerate(split_lines(iter([from_utf8(block.data)])), block.line):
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
                raise file_error(file, number, "column 1", f"found {describe(values)}. {advice}")
            yield number, values


def _flat(data: bytes, schema: pa.Schema | None) -> pa.RecordBatch | None:
    """The keys of `schema` or else all, as Arrow parses them. None if Python's might differ."""
    if not is_match(data, _FLAT_LINES):
        return None
    others = "infer" if schema is None else "ignore"
    with suppress(pa.ArrowException):
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
        arrays = []
        for values in (each.combine_chunks() for each in table.columns):
            if values.type == pa.float64():
                numbers = without_nan(values)
                # A NaN makes floats of whole numbers.
                if schema is None and numbers is not values and not _has_fraction(numbers):
                    return None
                values = numbers
            is_text = schema is not None and values.type == pa.string()
            arrays.append(without_empty(values) if is_text else values)
        return pa.record_batch(arrays, names=table.column_names)
    return None


def _type_of(values: list[Any]) -> pa.DataType:
    with suppress(*_UNFIT):
        return pa.array(values).type
    # Arrow refuses a long whole number beside a fraction, but only in one block.
    return pa.array(_with_ints_as(lambda it: 0 if abs(it) < 2**63 else it, values)).type


def _with_ints_as(change: Callable[[int], object], value: Any) -> Any:
    if type(value) is list:
        return [_with_ints_as(change, each) for each in value]
    return change(value) if type(value) is int else value


def _has_fraction(numbers: pa.Array) -> bool:
    return bool(pc.not_equal(pc.floor(numbers), numbers).true_count)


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
