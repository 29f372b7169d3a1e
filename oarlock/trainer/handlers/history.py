"""A run's figures in memory."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.base.checks import whole_number
from oarlock.base.files import PathLike, as_path
from oarlock.base.tables import html_table, text_table
from oarlock.trainer.events import BaseEvent, BeginTraining, validation_at
from oarlock.trainer.handlers.history_table import history_table
from oarlock.trainer.handlers.plots import Columns, plot_curves
from oarlock.trainer.handlers.recorder import Recorder
from oarlock.trainer.handlers.rows import COUNTS, KINDS, NAMED_TEST, Row, event_of_test, read_rows


class _Table:
    """Every `stride`-th row so far, and the latest one."""

    def __init__(self) -> None:
        self.columns: dict[str, array[float]] = {}
        self.seen, self.stride = 0, 1

    def add(self, numbers: dict[str, float], most: int | None) -> None:
        if self.seen and (self.seen - 1) % self.stride:
            for column in self.columns.values():
                column.pop()
        length = len(next(iter(self.columns.values()), ()))
        while most is not None and length >= most:
            self.columns = {name: column[::2] for name, column in self.columns.items()}
            self.stride, length = 2 * self.stride, (length + 1) // 2
        for name in numbers:
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * length
        for name, column in self.columns.items():
            column.append(numbers.get(name, math.nan))
        self.seen += 1

    def arrays(self) -> Columns:
        arrays = {name: np.array(column) for name, column in self.columns.items()}
        return {
            name: each.astype(np.int64) if name in COUNTS and np.isfinite(each).all() else each
            for name, each in arrays.items()
        }


class History(Recorder):
    """Keeps the loss and metrics of batches, passes and tests, across `train()` calls and resumes.

    It prints as a table, and a notebook shows it as one.

    Args:
        every: Keep the batches whose step this divides, or with None no batches.
        gradient_norms: Add the norm of the whole gradient, and of each parameter's.
        max_rows: A table that would grow beyond this drops every other row, which bounds the size
            of checkpoints. The first and the latest row always stay. None keeps all.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> pool["_line.w0"] = [[0.0]]
        >>> samples = [{"x": [-1.0], "y": [-2.0]}, {"x": [1.0], "y": [2.0]}]
        >>> history = handlers.History()
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train(samples, model, pool, 2, samples, event_handler=history)
        >>> history.passes["cost"]
        array([4., 1.])
        >>> print(history)
        pass  step  cost  test cost
           1     1     4          1
           2     2     1       0.25
    """

    def __init__(
        self, *, every: int | None = 1, gradient_norms: bool = False, max_rows: int | None = 10_000
    ) -> None:
        super().__init__(every, gradient_norms)
        self._most = None if max_rows is None else whole_number("max_rows", max_rows, least=2)
        self._tables = {kind: _Table() for kind in KINDS}
        self._first_test: str | None = None

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining) and (run := validation_at(event)) and run.readers:
            self._first_test = event_of_test(next(iter(run.readers)))

    @classmethod
    def load(cls, path: PathLike) -> "History":
        """All the rows of a file that `CSVLog` or `JSONLinesLog` wrote, or is still writing."""
        history = cls(max_rows=None)
        latest: list[str] = []
        for row in read_rows(as_path(path)):
            history._record([row])
            # The tests that end a pass come in the readers' order, whatever was tested before.
            if row.event.startswith(NAMED_TEST):
                latest = [*(each for each in latest if each != row.event), row.event]
            elif row.event == "pass" and latest:
                history._first_test, latest = latest[0], []
        return history

    @property
    def batches(self) -> Columns:
        """An array for each column, such as "step" and "cost". A missing figure is NaN."""
        self._read()
        return self._tables["batch"].arrays()

    @property
    def passes(self) -> Columns:
        """As `batches`, for the training figures of whole passes."""
        return self._tables["pass"].arrays()

    @property
    def tests(self) -> Columns:
        """As `batches`, for the results on test data. Of named readers, the first one's."""
        named = (kind for kind in self._tables if kind.startswith(NAMED_TEST))
        return self._tables.get(self._first_test or next(named, "test"), _Table()).arrays()

    @property
    def tests_by_name(self) -> dict[str | None, Columns]:
        """As `tests`, for each test reader. Results that have no name are under None.

        For example:

            history.tests_by_name["shifted"]["cost"]
        """
        return {
            None if kind == "test" else kind.removeprefix(NAMED_TEST): table.arrays()
            for kind, table in self._tables.items()
            if kind.startswith("test") and table.seen
        }

    def plot(
        self,
        path: PathLike | None = None,
        *,
        names: str | Sequence[str] | None = None,
        log_scale: bool = False,
    ) -> Any:
        """Draw a panel for each figure against the step, and return the matplotlib Figure.

        Args:
            path: An image file to write too, such as curves.png, .svg or .pdf.
            names: The columns to draw. By default all but single parameters' gradient norms.
            log_scale: Use logarithmic value axes.

        Example:
            >>> from oarlock import parameters, topology
            >>> from oarlock.topology import data_type, layer
            >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
            >>> x = layer.data("x", data_type.dense_vector(1))
            >>> y = layer.data("y", data_type.dense_vector(1))
            >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
            >>> model = topology.parse_network(cost)
            >>> pool = parameters.create(model)
            >>> history = handlers.History()
            >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
            >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, 5, event_handler=history)
            >>> figure = history.plot("curves.png", names="cost")
        """
        return plot_curves({"": self}, path, names, log_scale)

    def __str__(self) -> str:
        rows, caption = history_table(self)
        return f"{text_table(rows, range(len(rows[0])))}\n{caption}".rstrip()

    def _repr_html_(self) -> str:
        rows, caption = history_table(self)
        return html_table(rows, range(len(rows[0])), caption)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def state_dict(self) -> dict[str, Any]:
        """The tables, as arrays."""
        self._read()
        return {
            kind: {"columns": table.arrays(), "seen": table.seen, "stride": table.stride}
            for kind, table in self._tables.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._unread.clear()
        self._tables = {kind: _Table() for kind in state}
        for kind, table in self._tables.items():
            table.seen, table.stride = state[kind]["seen"], state[kind]["stride"]
            table.columns = {
                name: array("d", np.asarray(column, np.float64).tobytes())
                for name, column in state[kind]["columns"].items()
            }

    def _record(self, rows: list[Row]) -> None:
        for row in rows:
            if row.event not in self._tables:
                self._tables[row.event] = _Table()
            self._tables[row.event].add(row.numbers, self._most)
