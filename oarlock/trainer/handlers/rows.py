"""A row of a log, and its two spellings: CSV and JSON Lines."""

import csv
import io
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.base.checks import describe
from oarlock.base.errors import FileFormatError
from oarlock.base.files import read_bytes
from oarlock.base.text import decode_text

KINDS = ("batch", "pass", "test")
NAMED_TEST = "test/"
"""The event of a named test reader's rows is this, and then the name."""
COUNTS = ("step", "pass_id", "num_samples")
"""The columns that say where a row stands. All others are figures."""
NORM = "gradient_norm"

_TAKEN = frozenset(["event", *COUNTS, "cost", "learning_rate", NORM])
# A spreadsheet runs a cell that starts with one of these, but for the quote, which prevents that.
_ACTIVE = ("=", "+", "-", "@", "'")


class Row(NamedTuple):
    """The numbers of one event, which is one of KINDS or a named test, by column."""

    event: str
    numbers: dict[str, float]


def event_of_test(name: str | None) -> str:
    """The event of a test reader's rows."""
    return "test" if name is None else f"{NAMED_TEST}{name}"


def metric_column(name: str) -> str:
    """A metric's own name, unless another column could have it."""
    taken = name in _TAKEN or name.startswith((f"{NORM}/", "metrics/"))
    return f"metrics/{name}" if taken else name


def as_text(name: str) -> str:
    """A name as a CSV cell that no spreadsheet takes for a formula."""
    return f"'{name}" if _is_active(name) else name


def csv_header(columns: Iterable[str]) -> str:
    """The first record, without its line end."""
    text = io.StringIO()
    csv.writer(text).writerow(["event", *map(as_text, columns)])
    return text.getvalue().removesuffix("\r\n")


def csv_line(row: Row, columns: Iterable[str]) -> str:
    """One record, without its line end."""
    return ",".join([row.event, *(str(row.numbers.get(name, "")) for name in columns)])


def json_line(row: Row) -> str:
    """One object. JSON has no NaN or infinity, so those are null."""
    numbers = {name: each if math.isfinite(each) else None for name, each in row.numbers.items()}
    return json.dumps({"event": row.event, **numbers})


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a log of either kind."""
    text = decode_text(read_bytes(path), path)
    is_json = text.lstrip().startswith("{")
    for line, cells in _json_records(text, path) if is_json else _csv_records(text, path):
        event = cells.pop("event", None)
        is_named = isinstance(event, str) and event.startswith(NAMED_TEST)
        if not (event in KINDS or is_named) or "step" not in cells:
            raise _not_a_log(path, line, f"a row needs a step, and an event out of {KINDS}")
        numbers = {}
        for name, cell in cells.items():
            try:
                numbers[name] = math.nan if cell is None else float(cell)
            except (TypeError, ValueError, OverflowError):
                raise _not_a_log(path, line, f"{name!r} is {describe(cell)}, no number") from None
            if name in COUNTS and not (numbers[name].is_integer() and abs(numbers[name]) < 2**53):
                raise _not_a_log(path, line, f"{name!r} is {describe(cell)}, no whole number")
        yield Row(event, numbers)


def _json_records(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(text, newline=None)
    for at, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield at, record
        elif line.strip():
            if line.endswith("\n"):
                raise _not_a_log(path, at, "this is not a JSON object")
            _warn_of_last_line(path)


def _csv_records(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    # Without its line end, the last line may have been cut in the middle of a number.
    whole = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    if text[len(whole) :].strip():
        _warn_of_last_line(path)
    records = csv.reader(io.StringIO(whole, newline=""))
    names: Sequence[str] = ()
    try:
        for cells in records:
            if not any(cell.strip() for cell in cells):
                continue
            if not names:
                names = [c[1:] if c[:1] == "'" and _is_active(c[1:]) else c for c in cells]
                if not {"event", "step"} <= set(names):
                    problem = "the header needs the columns event and step, between commas"
                    raise _not_a_log(path, records.line_num, problem)
            elif len(cells) > len(names):
                raise _not_a_log(path, records.line_num, "there are more cells than columns")
            else:
                yield records.line_num, {n: c for n, c in zip(names, cells, strict=False) if c}
    except csv.Error as error:
        raise _not_a_log(path, records.line_num, str(error)) from None


def _warn_of_last_line(path: Path) -> None:
    warnings.warn(
        f"The last line of {path} has no line end and may be half written, so it is left out.",
        stacklevel=1,
    )


def _is_active(name: str) -> bool:
    return name.startswith(_ACTIVE) or name[:1].isspace()


def _not_a_log(path: Path, line: int, problem: str) -> FileFormatError:
    return FileFormatError(
        f"{path}, line {line}: {problem}. Give a log as CSVLog or JSONLinesLog wrote it."
    )
