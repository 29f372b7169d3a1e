"""A tqdm bar for each pass."""

import sys
from typing import Any, TextIO

from tqdm import tqdm

from oarlock.base.ranks import is_root, world_size
from oarlock.trainer.events import (
    BaseEvent,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    TestResult,
)
from oarlock.trainer.handlers.recorder import LAG

# A notebook cannot be asked for its size, and the terminal behind it is the server's.
_NOTEBOOK_SIZE = {"ncols": 88, "nrows": 20}


class _AboveTheBar:
    """Standard output that shares its lines with the bar. It clears the bar before each line."""

    def __init__(self, stream: TextIO, bar: Any) -> None:
        self.stream = stream
        self._bar = bar
        self._in_a_line = False

    def write(self, text: str) -> int:
        if text and not self._in_a_line:
            self._bar.clear()
        written = self.stream.write(text)
        if text:
            self._in_a_line = not text.endswith("\n")
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class ProgressBar:
    """Shows each pass's batches and a recent cost, and ends its line with the pass's figures.

    `train(progress=True)` adds one. It writes to `file`, by default standard error, or
    in a notebook standard output.
    """

    def __init__(self, *, file: TextIO | None = None) -> None:
        self._file = file
        self._bar: Any = None
        self._output: _AboveTheBar | None = None
        self._num_passes = 0
        self._batches: int | None = None
        self._earlier: CompleteTrainOneBatch | None = None
        self._tested: dict[str | None, str] = {}

    def __call__(self, event: BaseEvent) -> None:
        if not is_root():
            return
        if isinstance(event, CompleteTrainOneBatch):
            if self._bar.update(event.batch_id + 1 - self._bar.n):
                self._show_cost(event)
        elif isinstance(event, BeginTraining):
            self._earlier = None
            self._num_passes, self._batches = event.num_passes, None
        elif isinstance(event, BeginPass):
            self._open(f"pass {event.pass_id + 1}/{self._num_passes}")
        elif isinstance(event, TestResult):
            title = "test" if event.name is None else f"test {event.name}:"
            self._tested[event.name] = f" | {title} {figures_of(event)}"
        elif isinstance(event, EndPass):
            self._batches = self._bar.total = self._bar.n
            # The last line is not redrawn, so it may wrap, and need not lose its end.
            self._bar.ncols, self._bar.dynamic_ncols = None, False
            self._bar.bar_format = "{desc} [{elapsed}]{postfix}"
            figures = figures_of(event) + "".join(self._tested.values())
            self._bar.set_postfix_str(figures, refresh=False)
            self.close()
        elif isinstance(event, EndTraining):
            self.close()

    def close(self) -> None:
        """End the current bar, if there is one."""
        current: object = sys.stdout
        if self._output is not None and self._output is current:
            sys.stdout = self._output.stream
        if self._bar is not None:
            self._bar.close()
        self._bar, self._output, self._tested = None, None, {}

    def _show_cost(self, event: CompleteTrainOneBatch) -> None:
        """The batch of the redraw before is long done, so reading it waits for nothing."""
        if self._earlier is not None:
            # Reading an unchecked batch could find a divergence on this process alone.
            if world_size() > 1 and event.step - self._earlier.step <= LAG:
                return
            self._bar.set_postfix_str(f"cost {self._earlier.cost:.4g}", refresh=False)
        self._earlier = event

    def _open(self, title: str) -> None:
        self.close()
        in_notebook = self._file is None and _is_notebook()
        where: dict[str, Any] = {"file": self._file, "dynamic_ncols": True}
        if in_notebook:
            # Standard error would be red, and would leave a stale bar above each print.
            where = {"file": sys.stdout, **_NOTEBOOK_SIZE}
        # A reader has no length, so the pass before is the best guess at this one's.
        self._bar = tqdm(desc=title, total=self._batches, unit=" batches", **where)
        if in_notebook or (self._file is None and sys.stdout is not None and sys.stdout.isatty()):
            sys.stdout = self._output = _AboveTheBar(sys.stdout, self._bar)


def is_watched() -> bool:
    """Whether standard error goes to a terminal or a notebook."""
    return _is_notebook() or bool(sys.stderr and sys.stderr.isatty())


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def figures_of(event: TestResult | EndPass) -> str:
    """The cost and the metrics on one short line."""
    figures = {"cost": event.cost, **event.metrics}
    return ", ".join(
        f"{name.removeprefix('classification_')} {value:.4g}" for name, value in figures.items()
    )
