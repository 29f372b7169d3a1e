"""The loop, which only steps and announces."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from oarlock.base.passes import reading_pass
from oarlock.parameters import IParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.readers.protocol import reading
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    StopTraining,
    TestResult,
    close_event,
    open_event,
)
from oarlock.trainer.feeder import Fed, Feeder
from oarlock.trainer.interrupts import InterruptGuard
from oarlock.trainer.model import Model
from oarlock.trainer.progress import Progress
from oarlock.trainer.reports import Figures, Report, Reports, Tally

Handler = Callable[[Any], object]
Source = Callable[[], Iterable[Any]]


def measure(model: Model, store: Store, feeder: Feeder, reader: Source, source: str) -> Figures:
    """The cost and metrics of a reader's samples, in test mode."""
    evaluate, tally = model.evaluation(None), Tally(model.reporter)
    with reading_pass(0), reading(reader, "The test reader") as items:
        for fed in feeder.batches(items, source):
            tally.add(Report(Reports(evaluate(store, fed.arrays))), fed.size)
    return tally.figures()


class _ReadAhead:
    """The batches that have been read and not yet trained on.

    Attributes:
        fault: The error that ended the reading. It waits until the batches before it are done.
    """

    def __init__(self, batches: Iterator[Fed]) -> None:
        self.upcoming: deque[Fed] = deque()
        self.fault: Exception | None = None
        self._batches = batches

    def fill(self, count: int) -> None:
        """Read until there are `count`."""
        try:
            self.upcoming.extend(islice(self._batches, max(count - len(self.upcoming), 0)))
        except Exception as error:
            self.fault = error


@dataclass
class Loop:
    """One call of `train()`, with its arguments checked."""

    model: Model
    progress: Progress
    pool: IParameterPool
    feeder: Feeder
    reader: Source
    test_reader: Source | None
    handlers: Sequence[Handler]
    read_ahead: int

    def __post_init__(self) -> None:
        self._store = store_of(self.pool)
        self._guard = InterruptGuard()

    def run(self, num_passes: int) -> None:
        """Train until the passes are done or a handler stops it."""
        stopped = False
        with self._guard.installed():
            try:
                self._announce(BeginTraining(num_passes, self.progress.steps))
                for pass_id in range(num_passes):
                    self._run_pass(pass_id)
            except StopTraining:
                stopped = True
            finally:
                self.progress.settle(self._store)
            with suppress(StopTraining):
                self._announce(EndTraining(self.progress.steps, stopped))

    def _run_pass(self, pass_id: int) -> None:
        progress = self.progress
        self._announce(BeginPass(pass_id, progress.steps))
        with reading_pass(progress.passes), reading(self.reader, "train_data_reader") as items:
            batches = self.feeder.batches(items, f"pass {pass_id} of the training data")
            figures = self._train_on(batches, pass_id)
        if self.test_reader is not None:
            source = f"the test data after pass {pass_id}"
            tested = measure(self.model, self._store, self.feeder, self.test_reader, source)
            self._announce(TestResult(*tested, pass_id, progress.steps))
        self._announce(EndPass(*figures, pass_id, progress.steps))

    def _train_on(self, batches: Iterator[Fed], pass_id: int) -> Figures:
        progress, reporter = self.progress, self.model.reporter
        tally, batch_id, ahead = Tally(reporter), 0, _ReadAhead(batches)
        ahead.fill(1)
        while ahead.upcoming:
            self._announce(BeginIteration(pass_id, batch_id, progress.steps + 1))
            report = progress.advance(self._store, ahead.upcoming, self._guard)
            if batch_id == 0:
                progress.passes += 1
            size = ahead.upcoming.popleft().size
            tally.add(report, size)
            # Reading goes on while the device works, and before a handler waits for the device.
            ahead.fill(min(progress.batches_wanted(), self.read_ahead))
            self._announce(
                CompleteTrainOneBatch(pass_id, batch_id, progress.steps, size, report, reporter)
            )
            if not ahead.upcoming:
                ahead.fill(1)
            batch_id += 1
        if ahead.fault is not None:
            raise ahead.fault
        return tally.figures()

    def _announce(self, event: BaseEvent) -> None:
        """Give the event to every handler, also after one of them has asked to stop."""
        stop = None
        open_event(event, self.pool)
        try:
            for handler in self.handlers:
                try:
                    handler(event)
                except StopTraining as request:
                    stop = request
        finally:
            close_event(event)
        if stop is not None:
            raise stop
