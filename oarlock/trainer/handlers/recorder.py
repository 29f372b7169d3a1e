"""Turning events into rows of figures, which is what History and every log keep."""

import math
import time
from abc import abstractmethod
from collections import deque
from contextlib import suppress

from oarlock.base.checks import flag, whole_number
from oarlock.base.errors import DivergenceError
from oarlock.base.ranks import world_size
from oarlock.trainer.events import (
    BaseEvent,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    TestResult,
)
from oarlock.trainer.handlers.filters import Follower
from oarlock.trainer.handlers.rows import NORM, Row, event_of_test, metric_column

LAG = 32
"""A batch this many steps back has been fetched and checked, so reading it waits for nothing."""

_LONGEST_SILENCE = 1.0


class Recorder(Follower):
    """Makes a row of each test, each pass, and each batch whose step `every` divides.

    Batches are read late and in groups, so that the device always has work. The rows and their
    order never depend on that.
    """

    def __init__(self, every: int | None, gradient_norms: bool) -> None:
        self._every = None if every is None else whole_number("every", every)
        self._gradient_norms = flag("gradient_norms", gradient_norms)
        self._unread: deque[tuple[CompleteTrainOneBatch, float | None]] = deque()
        self._read_at = time.monotonic()

    def __call__(self, event: BaseEvent) -> None:
        super().__call__(event)
        if isinstance(event, CompleteTrainOneBatch):
            if self._every and event.step % self._every == 0:
                # A user's schedule may give another rate if it is asked later.
                self._unread.append((event, event.learning_rate))
            if self._unread:
                self._keep_up(event.step)
        elif isinstance(event, TestResult | EndPass):
            self._read()
            kind = event_of_test(event.name) if isinstance(event, TestResult) else "pass"
            self._record([_row(kind, event)])
        elif isinstance(event, BeginTraining):
            if self._gradient_norms:
                event.ask_for_gradient_norms()
            event.at_exit(self._leave)
        elif isinstance(event, EndTraining):
            self._read()

    @abstractmethod
    def _record(self, rows: list[Row]) -> None:
        """Keep the next rows."""

    def _keep_up(self, step: int) -> None:
        if self._unread[0][0].step <= step - 2 * LAG:
            self._read(up_to=step - LAG)
        # A read can find a divergence, which all processes must do at the same batch.
        elif time.monotonic() - self._read_at > _LONGEST_SILENCE and world_size() == 1:
            self._read(up_to=step - 1)

    def _read(self, up_to: float = math.inf) -> None:
        rows = []
        try:
            while self._unread and self._unread[0][0].step <= up_to:
                rows.append(self._batch_row(*self._unread[0]))
                self._unread.popleft()
        except DivergenceError:
            # This batch and those after it have been undone.
            self._unread.clear()
            raise
        finally:
            if rows:
                self._read_at = time.monotonic()
                self._record(rows)

    def _batch_row(self, event: CompleteTrainOneBatch, rate: float | None) -> Row:
        row = _row("batch", event)
        if rate is not None:
            row.numbers["learning_rate"] = rate
        if self._gradient_norms and (norms := event.gradient_norms) is not None:
            row.numbers[NORM] = math.hypot(*norms.values())
            row.numbers.update({f"{NORM}/{name}": float(norm) for name, norm in norms.items()})
        return row

    def _leave(self) -> None:
        with suppress(DivergenceError):
            self._read()


def _row(kind: str, event: CompleteTrainOneBatch | TestResult | EndPass) -> Row:
    numbers = {
        "step": event.step,
        "pass_id": event.pass_id,
        "num_samples": event.num_samples,
        "cost": event.cost,
        **{metric_column(name): float(value) for name, value in event.metrics.items()},
    }
    return Row(kind, {name: value for name, value in numbers.items() if value is not None})
