"""Opening a table of any kind."""

import json
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from oarlock.base.checks import describe, flag
from oarlock.base.errors import ArgumentError, choices
from oarlock.base.files import file_errors
from oarlock.readers.foreign import is_frame
from oarlock.readers.sources.lines import TextFile
from oarlock.readers.sources.tabular.arrow_tables import FrameTable, ParquetTable
from oarlock.readers.sources.tabular.csv_header import Layout
from oarlock.readers.sources.tabular.csv_table import CsvTable
from oarlock.readers.sources.tabular.file_table import plain_file
from oarlock.readers.sources.tabular.json_table import JsonTable
from oarlock.readers.sources.tabular.table import Table

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab|jsonl|ndjson|parquet|pq)(\.gz)?$", re.IGNORECASE)


def open_table(
    source: Any, *, encoding: str | None = None, day_first: bool | None = None, **layout: Any
) -> Table:
    """A CSV, JSON Lines or Parquet file, a pandas or Polars frame, or an Arrow table.

    `layout` has the options of `readers.csv` for a CSV file. Other sources need none of them.
    """
    if isinstance(source, Table):
        return source
    if unknown := sorted(layout.keys() - (known := Layout.__dataclass_fields__.keys())):
        raise ArgumentError(f"A table has no option {unknown[0]!r}. {choices(unknown[0], known)}")
    checked = Layout.checked(**layout)
    day_first = None if day_first is None else flag("day_first", day_first)
    if is_frame(source):
        return FrameTable(source, day_first)
    if not isinstance(source, str | os.PathLike):
        hint = " Call its collect() first." if hasattr(source, "collect") else ""
        raise ArgumentError(
            "A table must be a file's path, a pandas or Polars DataFrame or an Arrow table, got "
            f"{describe(source)}.{hint}"
        )
    text = TextFile(source, encoding)
    if _is_parquet(plain_file(text.path)) or text.path.suffix.lower() in (".parquet", ".pq"):
        return ParquetTable(text.path, day_first)
    if _JSON_NAME.search(text.path.name) or _starts_with_an_object(text):
        return JsonTable(text, day_first)
    return CsvTable(text, checked, day_first)


def is_table_file(path: Path) -> bool:
    """Whether it has the suffix of a table, or is a Parquet file under any name."""
    return bool(_TABLE_NAME.search(path.name)) or (path.is_file() and _is_parquet(path))


def _is_parquet(file: Path) -> bool:
    with file_errors("read", file), file.open("rb") as stream:
        start = stream.read(5)
    # A CSV file may have a first column called PAR1.
    return start[:4] == b"PAR1" and start[4:] not in b",;\t|\r\n" and not start[4:].isalnum()


def _starts_with_an_object(text: TextFile) -> bool:
    with closing(text.lines()) as lines:
        first = next(filter(str.strip, lines), "")
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(first), dict)
    return False
