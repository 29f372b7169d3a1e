"""Writing the figures for TensorBoard."""

import time
import warnings
import weakref
from typing import Any

from oarlock.base.errors import MissingExtraError
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.base.ranks import is_root
from oarlock.trainer.events import BaseEvent, BeginTraining
from oarlock.trainer.handlers.recorder import Recorder
from oarlock.trainer.handlers.rows import COUNTS, Row

_FLUSH_SECONDS = 2.0


class TensorBoard(Recorder):
    """Writes the rows of `CSVLog` as scalars, with tags such as `batch/cost` and `test/cost`.

    `folder` is one run's. A resumed run adds a file to it, which tells TensorBoard to drop what
    was written after the checkpoint. The other arguments are those of `CSVLog`.
    """

    def __init__(
        self, folder: PathLike, *, every: int | None = 1, gradient_norms: bool = False
    ) -> None:
        super().__init__(every, gradient_norms)
        self._folder = as_path(folder, "folder").absolute()
        try:
            from tensorboardX import event_file_writer
            from tensorboardX.proto import event_pb2
        except ImportError as error:
            raise MissingExtraError.of("TensorBoard", "tensorboardX", "tensorboard") from error
        # SummaryWriter writes from a thread, so its flush does not say that a row is on disk.
        self._writer_class, self._event_class = event_file_writer.EventsWriter, event_pb2.Event
        self._writer: Any = None
        self._flushed_at, self._flushed = time.monotonic(), True
        self._step, self._in_place = 0, False
        # TensorBoard drops whole steps, and a checkpoint can come between the rows of one.
        self._rows_of_step: list[Row] = []

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, BeginTraining) and is_root():
            event.at_exit(self._flush)
            if self._writer is None and self._files() and not event.step:
                warnings.warn(
                    f"{self._folder} holds the events of an earlier run. Its files stay, but "
                    "TensorBoard will show this run in its place. To see both, give each a folder.",
                    stacklevel=1,
                )

    def state_dict(self) -> dict[str, Any]:
        """The rows of the latest step."""
        self._read()
        self._flush()
        return {"step": self._step, "rows": [tuple(row) for row in self._rows_of_step]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        self._unread.clear()
        rows = [Row(*row) for row in state["rows"]]
        if (state["step"], len(rows)) != (self._step, len(self._rows_of_step)):
            self._step, self._rows_of_step, self._in_place = state["step"], rows, False

    def _record(self, rows: list[Row]) -> None:
        if not is_root():
            return
        if not self._in_place:
            self._go_back()
        for row in rows:
            if (step := int(row.numbers.get("step", self._step))) != self._step:
                self._step, self._rows_of_step = step, []
            self._rows_of_step.append(row)
            self._write_row(row)
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self._flush()

    def _files(self) -> int:
        with file_errors("write to", self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            return len(list(self._folder.glob("*tfevents*")))

    def _go_back(self) -> None:
        """Have readers drop the current step and all later ones, and write this one again."""
        if self._writer is None:
            # The rest of the name is the time in seconds, which two files can share.
            suffix = f".{self._files():06}"
            with file_errors("write to", self._folder):
                self._writer = self._writer_class(str(self._folder / "events"), suffix)
            weakref.finalize(self, self._writer.close)
        self._write(session_log={"status": "START"})
        self._in_place = True
        for row in self._rows_of_step:
            self._write_row(row)

    def _write_row(self, row: Row) -> None:
        values = [
            {"tag": f"{row.event}/{name}", "simple_value": value}
            for name, value in row.numbers.items()
            if name not in COUNTS
        ]
        self._write(summary={"value": values})

    def _write(self, **content: Any) -> None:
        event = self._event_class(wall_time=time.time(), step=self._step, **content)
        with file_errors("write to", self._folder):
            self._writer.write_event(event)
        self._flushed = False

    def _flush(self) -> None:
        if not self._flushed:
            with file_errors("write to", self._folder):
                self._writer.flush()
            self._flushed_at, self._flushed = time.monotonic(), True
