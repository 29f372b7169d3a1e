"""The objects of a JSON Lines file, as dicts of typed values."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.base.checks import describe
from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike
from oarlock.readers.protocol import Reader, reading
from oarlock.readers.sources.lines import text_file
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.cells import BadCell, NotANumber, Numerals, is_blank
from oarlock.readers.sources.tabular.columns import (
    SURVEY_CHARACTERS,
    SURVEY_ROWS,
    Columns,
    Gather,
    Missing,
    Names,
    Sample,
    Types,
    file_error,
    fraction_error,
    in_float32,
)

_WORDS = {
    int: "a number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class _Record(NamedTuple):
    line: int
    characters: int
    values: dict[str, Any]


def jsonl(
    path: PathLike,
    *,
    gather: Gather | None = None,
    keep: Names | None = None,
    drop: Names = (),
    types: Types | None = None,
    missing: Missing | None = None,
    dtype: str = "float32",
    encoding: str | None = None,
) -> Reader[Sample]:
    """A dict for each line of a JSON Lines file, gzipped or not. Each key has one type.

    The options are those of `csv`, with keys for columns. A list of numbers can be gathered too.
    """
    file = existing_file(path)
    lines = text_file(file, encoding)
    columns = Columns(gather, keep, drop, types, missing, dtype)

    def samples() -> Iterator[Sample]:
        with reading(lines) as text:
            records = _records(file, text)
            first: list[_Record] = []
            characters = 0
            for record in records:
                first.append(record)
                characters += record.characters
                if len(first) == SURVEY_ROWS or characters > SURVEY_CHARACTERS:
                    break
            if not first:
                raise FileFormatError(f"{file} has no rows.")
            yield from map(_Converter(file, columns, first).sample, chain(first, records))

    return samples


def _records(file: Path, lines: Iterator[str]) -> Iterator[_Record]:
    decode = json.JSONDecoder(object_pairs_hook=_object, strict=False).decode
    advice = "Each line must be one whole JSON object."
    for number, line in enumerate(lines, 1):
        if not line.strip():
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
        yield _Record(number, len(line), values)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadCell(f"the key {key!r} comes twice in one object. Rename or remove one.")
    return values


def _is_absent(value: object) -> bool:
    return value is None or (type(value) is float and math.isnan(value))


class _Converter:
    """Decides each key's type from the first records, and holds every record to it."""

    def __init__(self, file: Path, columns: Columns, first: list[_Record]) -> None:
        self._file, self._columns = file, columns
        self._known = dict.fromkeys(key for record in first for key in record.values)
        # A key may come only later in the file. One that two options name is no slip of the pen.
        typed = [*columns.types, *columns.fills]
        self._known |= dict.fromkeys(key for key in typed if key in (columns.keep or ()))
        self._plan = columns.plan(list(self._known), file)
        self._numerals = Numerals(".")
        self._kinds = {key: self._kind(key, first) for key in self._plan.fields}
        self._lengths: dict[str, int] = {}

    def sample(self, record: _Record) -> Sample:
        values = record.values
        sample = {}
        key = ""
        try:
            if self._columns.takes_the_rest and not values.keys() <= self._known.keys():
                key = next(each for each in values if each not in self._known)
                raise BadCell(
                    "no earlier line has this key. Name the keys to read in keep= and gather=; "
                    "if this is one of them, put it in keep= and give its type with types=."
                )
            for field, keys in self._plan.vectors.items():
                numbers = []
                for key in keys:
                    numbers += self._components(key, values.get(key))
                sample[field] = self._columns.vector(numbers)
            for key, kind in self._kinds.items():
                sample[key] = self._value(key, kind, values.get(key))
        except BadCell as fault:
            raise file_error(self._file, record.line, f"key {key!r}", fault) from None
        return sample

    def _kind(self, key: str, first: list[_Record]) -> type:
        columns = self._columns
        if key in columns.types:
            return columns.types[key]
        values = [record.values.get(key) for record in first]
        kinds = Counter(type(value) for value in values if not _is_absent(value))
        if not kinds:
            return float if key in columns.fills else str
        texts = sum(type(value) is str and not is_blank(value.strip()) for value in values)
        if kinds[int] + kinds[float] >= max(1, texts, kinds[bool], kinds[list], kinds[dict]):
            return columns.number_type(key, float not in kinds)
        return kinds.most_common(1)[0][0]

    def _value(self, key: str, kind: type, value: Any) -> Any:
        columns = self._columns
        if key in columns.classes:
            return columns.class_id(key, value if isinstance(value, str) else json.dumps(value))
        if kind in (int, float):
            return self._number(key, kind, value)
        if type(value) is kind:
            return value
        if kind is str and _is_absent(value):
            return ""
        if type(value) is int and key in columns.types:
            return str(value)
        raise self._mismatch(key, kind, value)

    def _number(self, key: str, kind: type, value: Any) -> Any:
        if _is_absent(value):
            return self._columns.filled(key, kind, "no value")
        declared = key in self._columns.types
        if type(value) is str and is_blank(value.strip()):
            return self._columns.filled(key, kind, describe(value))
        if type(value) is str and declared and "," not in value:
            read = self._numerals.whole if kind is int else self._numerals.real
            try:
                if (number := read(value.strip())) is not None:
                    return number
            except NotANumber:
                raise self._mismatch(key, kind, value) from None
            raise fraction_error(key, value)
        if type(value) not in (int, float) and not (declared and type(value) is bool):
            raise self._mismatch(key, kind, value)
        if abs(value) > 1e308:
            raise BadCell("this number is infinite or too large. Correct it.")
        if kind is int and value != int(value):
            raise fraction_error(key, value)
        return kind(value)

    def _components(self, key: str, value: Any) -> list[float]:
        if key in self._columns.classes:
            return [self._value(key, int, value)]
        items = value if type(value) is list else [value]
        if len(items) != (needed := self._lengths.setdefault(key, len(items))):
            raise BadCell(
                f"found {len(items)} values, but the first line has {needed}. A vector has one "
                "length; name a sequence in keep= instead."
            )
        kind = self._columns.types.get(key, float)
        return [
            float(item) if type(item) is bool else in_float32(self._number(key, kind, item))
            for item in items
        ]

    def _mismatch(self, key: str, kind: type, value: Any) -> BadCell:
        found = "no value" if _is_absent(value) else describe(value)
        return BadCell(
            f"found {found} where {_WORDS[kind]} is needed. Correct it, give the type with types=, "
            f"or pass drop=[{key!r}]."
        )
