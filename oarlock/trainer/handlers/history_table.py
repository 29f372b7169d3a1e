"""A History as one table, with the test metrics beside the training metrics of the same step."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.trainer.handlers.plots import Columns
from oarlock.trainer.handlers.rows import COUNTS, NORM

if TYPE_CHECKING:
    from oarlock.trainer.handlers.history import History

_FIRST_ROWS, _LAST_ROWS = 5, 15


def history_table(history: "History") -> tuple[list[list[str]], str]:
    """The heading and the rows, and a caption. Until there is a pass or a test, it has batches."""
    tables = [("", history.passes)] if history.passes else []
    for name, table in history.tests_by_name.items():
        tables.append(("test " if name is None else f"test {name}: ", table))
    caption = "" if tables else "Batches, since no pass has ended." * bool(history.batches)
    tables = tables or [("", history.batches)]

    columns = [
        (at, name)
        for at, (_, table) in enumerate(tables)
        for name in table
        if name not in COUNTS and not name.startswith(f"{NORM}/")
    ]
    joined = _joined([table for _, table in tables])

    def cells(places: dict[int, int]) -> list[str]:
        def value(at: int, name: str) -> float:
            column = tables[at][1].get(name)
            return math.nan if column is None else float(column[places[at]])

        first = next(iter(places))
        counts = (value(first, "pass_id") + 1, value(first, "step"))
        return [
            *("" if math.isnan(each) else f"{each:,.0f}" for each in counts),
            *(f"{value(at, name):.4g}" if at in places else "" for at, name in columns),
        ]

    heading = ["pass", "step", *(tables[at][0] + name for at, name in columns)]
    if len(joined) <= _FIRST_ROWS + _LAST_ROWS:
        return [heading, *map(cells, joined)], caption
    first, last = map(cells, joined[:_FIRST_ROWS]), map(cells, joined[-_LAST_ROWS:])
    caption += f" {_FIRST_ROWS + _LAST_ROWS} of {len(joined):,} rows."
    return [heading, *first, ["..."] * len(heading), *last], caption.strip()


def _joined(tables: list[Columns]) -> list[dict[int, int]]:
    """For each row to show, its index in each of the tables that have a part in it."""
    steps = [table.get("step", np.array([])) for table in tables]
    # Another trainer starts from step 1 again, and then a step does not tell whose test it was.
    is_one_run = all((np.diff(each) > 0).all() for each in steps)
    rows: dict[Any, dict[int, int]] = {}
    for at, own in enumerate(steps):
        for index, step in enumerate(own):
            rows.setdefault(step if is_one_run else (at, index), {})[at] = index
    return [rows[key] for key in sorted(rows)]
