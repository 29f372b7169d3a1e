"""Logs in text files: CSV and JSON Lines."""

from abc import abstractmethod
from typing import Any, ClassVar

from oarlock.base.files import PathLike, as_path
from oarlock.base.ranks import is_root
from oarlock.trainer.events import BaseEvent, BeginTraining, EndTraining
from oarlock.trainer.handlers.log_file import LogFile, Mark
from oarlock.trainer.handlers.recorder import Recorder
from oarlock.trainer.handlers.rows import Row, csv_header, csv_line, json_line


class _TextLog(Recorder):
    _has_header: ClassVar[bool]

    def __init__(
        self, path: PathLike, *, every: int | None = 1, gradient_norms: bool = False
    ) -> None:
        super().__init__(every, gradient_norms)
        self._file = LogFile(as_path(path).absolute(), self._has_header)
        self._columns: dict[str, None] = {}
        self._first_step = 0

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining) and is_root():
            self._first_step = event.step
            self._file.begin()
        # A call that finds its work done may be followed by one that owns the rest of the file.
        elif isinstance(event, EndTraining) and is_root() and event.step != self._first_step:
            self._file.finish(*self._heading())

    def state_dict(self) -> dict[str, Any]:
        """How far the file goes, which takes the same room however long the run is."""
        self._read()
        self._file.sync()
        return {**self._file.mark._asdict(), "columns": list(self._columns)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._unread.clear()
        self._file.go_back(Mark(state["lines"], state["checksum"]))
        self._columns = dict.fromkeys(state["columns"])

    def _record(self, rows: list[Row]) -> None:
        if is_root():
            lines = [f"{line}\n".encode() for line in self._lines(rows)]
            self._file.append(*self._heading(), lines)

    def _heading(self) -> tuple[bytes, int]:
        header = f"{csv_header(self._columns)}\n" if self._columns else ""
        return header.encode(), len(self._columns)

    @abstractmethod
    def _lines(self, rows: list[Row]) -> list[str]: ...


class CSVLog(_TextLog):
    """Writes a row for each batch, test and pass to a CSV file, which a resumed run continues.

    Args:
        path: The file. What another run left there is kept under a numbered name.
        every: Log the batches whose step this divides, or with None no batches.
        gradient_norms: Add the norm of the whole gradient, and of each parameter's.

    Example:
        >>> from pathlib import Path
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> from oarlock.trainer import SGDTrainer, handlers, optimizer
        >>> x = layer.data("x", data_type.dense_vector(1))
        >>> y = layer.data("y", data_type.dense_vector(1))
        >>> cost = layer.square_error_cost(layer.fc(x, 1, name="line"), y)
        >>> model = topology.parse_network(cost)
        >>> pool = parameters.create(model)
        >>> log = handlers.CSVLog("log.csv")
        >>> trainer = SGDTrainer(optimizer.Momentum(0.25))
        >>> trainer.train([{"x": [1.0], "y": [2.0]}], model, pool, event_handler=log)
        >>> Path("log.csv").read_text().splitlines()[0]
        'event,step,pass_id,num_samples,cost,learning_rate'
    """

    _has_header = True

    def _lines(self, rows: list[Row]) -> list[str]:
        for row in rows:
            self._columns.update(dict.fromkeys(row.numbers))
        return [csv_line(row, self._columns) for row in rows]


class JSONLinesLog(_TextLog):
    """As `CSVLog`, with one JSON object a line. A figure that is not finite is null."""

    _has_header = False

    def _lines(self, rows: list[Row]) -> list[str]:
        return [json_line(row) for row in rows]
