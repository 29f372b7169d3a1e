"""CSV and JSON Lines files as sources of a model's samples."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import readers
from oarlock.base.errors import ArgumentError, DataError, FileFormatError, choices
from oarlock.cli.runs.feeds import (
    Feed,
    Feeds,
    is_class,
    is_dense,
    learn_classes,
    match_columns,
    targets_of,
)
from oarlock.cli.runs.flags import LAYOUT, Settings, names_in, spelling
from oarlock.readers.protocol import reading
from oarlock.readers.sources.streams import existing_file
from oarlock.readers.sources.tabular.columns import Sample
from oarlock.readers.sources.tabular.csv_layout import Layout, Table
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.inputs.fields import BATCHES_HINT, Unfit, field_for

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# The readers' advice names their Python arguments.
_AS_FLAGS = [
    (r"^(gather|keep|types|missing) names the (column|key)", r"The command needs the \2"),
    (r"^drop names", "--drop names"),
    (rf" in types\[{_QUOTED}\]", " that the model was trained on"),
    (rf", or pass types=\{{{_QUOTED}: \w+\}}[^.]*", ""),
    (r", give the type with types=,|, or give the column the type str with types=", ""),
    (r" and give text columns the type str with types=", ""),
    (r"; name a sequence in keep= instead", ""),
    (rf"drop=\[({_QUOTED})\]", r"--drop \1"),
    (rf"missing=\{{{_QUOTED}: 0\}} with the number to use", "--missing NUMBER"),
    (r"names=\[\.\.\.\]", "--names A,B,..."),
    (r"header=True", "--header"),
    (r"quote=None", "--quote ''"),
    (r"\bskip_(lines|footer)\b=?(?=\d)", r"--skip-\1 "),
    (r"\bskip_(lines|footer)\b=?", r"--skip-\1"),
    (r"\b(decimal|delimiter|encoding)=(?=['\"])", r"--\1 "),
    (r"\b(decimal|delimiter|encoding)=", r"--\1"),
]


class TableFile:
    """A file with named columns, which can be read again and again."""

    def __init__(self, path: Path, graph: Graph, settings: Settings) -> None:
        self.path, self._graph, self._settings = path, graph, settings
        if not existing_file(path).is_file():
            raise ArgumentError(f"{path} is read more than once, so it must be a plain file.")
        self._layout: dict[str, Any] = {name: settings.get(name) for name in LAYOUT}
        self._unfilled: list[str] = []
        with self._in_flags():
            self._is_json = bool(_JSON_NAME.search(path.name)) or self._starts_with_an_object()
        given = {name: value for name, value in self._layout.items() if value is not None}
        self._layout = {"encoding": given.pop("encoding", None)}
        if not self._is_json:
            self._layout |= {"quote": given.pop("quote", '"') or None, **given}
            if "names" in given:
                self._layout["names"] = names_in([given["names"]])
            if given.get("delimiter") == r"\t":
                self._layout["delimiter"] = "\t"

    def learn(self, layers: Collection[str], earlier: Feeds, *, classes: bool) -> Feeds:
        """Match columns to `layers` as `earlier` did, or afresh, and perhaps find the `classes`."""
        graph = self._graph
        matched = match_columns(graph, layers, self._widths(), self._settings, earlier, self.path)
        feeds = {}
        for name, columns in matched.items():
            before, data = earlier.get(name, Feed()), graph.inputs[name]
            feeds[name] = before if list(before.columns) == columns else Feed(columns)
            if is_class(data) and classes:
                values = {_text(row[0]) for row in self.cells(columns)}
                where = f"Column {columns[0]!r} of {self.path}"
                feeds[name] = Feed(columns, classes=learn_classes(values, data, before, where))
        return feeds

    def cells(self, columns: Sequence[str]) -> Iterator[list[Any]]:
        """Each row's values in these columns, as they are written."""
        types = {} if self._is_json else dict.fromkeys(columns, str)
        for row in self._rows(keep=columns, types=types):
            yield [row[column] for column in columns]

    def first_gap(self) -> int | None:
        """The line of the first empty row that has samples below it. It is no sample itself."""
        if self._is_json:
            return None
        with self._table() as table:
            expected = table.header_line and table.header_line + 1
            for line, cells in table.rows():
                # A header's names no longer show how many lines it took.
                if 0 < expected < line and self._is_empty(expected, table.delimiter):
                    return expected
                expected = line + 1 + "".join(cells).count("\n")
        return None

    def samples(self, feeds: Feeds) -> Iterator[Sample]:
        """Each row's checked fields, with ids for classes, and not yet standardized."""
        inputs = self._graph.inputs
        fields = {name: field_for(inputs[name]) for name in feeds}
        ids = {
            name: {each: at for at, each in enumerate(feed.classes)}
            for name, feed in feeds.items()
            if feed.classes and isinstance(feed.classes[0], int)
        }
        options, keys = self._plan(feeds)
        for number, row in enumerate(self._rows(**options, dtype="float64"), 1):
            sample = {name: row[key] for name, key in keys.items()}
            try:
                for name, field in fields.items():
                    if name in ids:
                        sample[name] = _id_of(sample[name], ids[name])
                    if is_dense(inputs[name]) and type(sample[name]) is not np.ndarray:
                        sample[name] = _vector(sample[name], field.take)
                    if is_dense(inputs[name]):
                        sample[name] = sample[name].astype(feeds[name].dtype, copy=False)
                    field.take(sample[name])
            except Unfit as problem:
                raise DataError(
                    f"{self.path}, sample {number}: {', '.join(map(repr, feeds[name].columns))} "
                    f"{str(problem).removesuffix(BATCHES_HINT)}"
                ) from None
            yield sample

    def _is_empty(self, line: int, delimiter: str) -> bool:
        with reading(readers.text_file(self.path, self._layout["encoding"])) as lines:
            return not next(islice(lines, line - 1, None), "").strip(f'{delimiter}" \t\r')

    def _plan(self, feeds: Feeds) -> tuple[dict[str, Any], dict[str, str]]:
        """The reader's options, and the key under which it gives each layer's field."""
        gather, keys, types, fills = {}, {}, dict[str, Any](), {}
        targets, missing = targets_of(self._graph), self._settings.get("missing")
        for name, feed in feeds.items():
            data = self._graph.inputs[name]
            if not feed.columns:
                raise DataError(f"The model was trained on images, but {self.path} is a file.")
            keys[name] = first = feed.columns[0]
            if name in targets or not is_dense(data):
                self._unfilled.extend(feed.columns)
            if is_class(data):
                named = feed.classes and isinstance(feed.classes[0], str)
                types[first] = list(feed.classes) if named else int
            elif is_dense(data) and (len(feed.columns) > 1 or data.output.size == 1):
                # No column can have this name.
                keys[name] = f"\n{name}"
                gather[keys[name]] = feed.columns
                if missing is not None and name not in targets:
                    fills.update(dict.fromkeys(feed.columns, missing))
            elif not self._is_json:
                raise DataError(
                    f"The data layer {name!r} takes a list, which a cell of {self.path} cannot "
                    "hold. Use a JSON Lines file."
                )
        keep = list(dict.fromkeys(key for key in keys.values() if key not in gather))
        fills = {column: fill for column, fill in fills.items() if column not in self._unfilled}
        return {"gather": gather, "keep": keep, "types": types, "missing": fills}, keys

    def _rows(self, **options: Any) -> Iterator[Sample]:
        read: Any = readers.jsonl if self._is_json else readers.csv
        with self._in_flags(), reading(read(self.path, **options, **self._layout)) as rows:
            yield from rows

    def _starts_with_an_object(self) -> bool:
        with reading(readers.text_file(self.path, self._layout["encoding"])) as lines:
            first = next(filter(str.strip, lines), "")
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(first), dict)
        return False

    def _widths(self) -> dict[str, int]:
        if self._is_json:
            dropped = names_in(self._settings.get("drop"))
            with reading(lambda: self._rows(drop=dropped, missing=0)) as rows:
                first = next(rows)
            return {key: _width(value) for key, value in first.items()} | dict.fromkeys(dropped, 1)
        with self._table() as table:
            return dict.fromkeys(filter(None, table.names), 1)

    @contextmanager
    def _table(self) -> Iterator[Table]:
        given = self._layout
        with self._in_flags():
            # This checks the options, which a Table takes on trust.
            readers.csv(self.path, **given)
            layout = Layout(**{name: given.get(name) for name in Layout.__dataclass_fields__})
            with reading(readers.text_file(self.path, given["encoding"])) as lines:
                yield Table(self.path, lines, layout)

    @contextmanager
    def _in_flags(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, FileFormatError) as error:
            message = str(error)
            for column in self._unfilled:
                advice = f"pass missing={{{column!r}: 0}} with the number to use"
                message = message.replace(advice, "remove the row")
            for pattern, flag in _AS_FLAGS:
                message = re.sub(pattern, flag, message)
            if (option := message.partition(" ")[0]) in LAYOUT:
                message = spelling(option) + message.removeprefix(option)
            raise type(error)(message) from error


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _width(value: object) -> int:
    return sum(map(_width, value)) if isinstance(value, list) else 1


def _id_of(value: int, ids: dict[Any, int]) -> int:
    if value not in ids:
        raise Unfit(
            f"is {value}, which is not one of the classes that the model was trained on. "
            f"{choices(value, ids)}"
        )
    return ids[value]


def _vector(nested: Any, check: Any) -> Any:
    """A key's list of numbers, which the reader passes on unchecked."""
    with np.errstate(over="ignore"):
        check(nested)
        vector = np.array(nested, np.float64).reshape(-1)
        if not np.isfinite(vector.astype(np.float32)).all():
            raise Unfit("has a number that is not finite in float32. Correct it.")
    return vector
