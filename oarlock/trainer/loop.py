"""The loop, which only steps and announces."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
from oarlock.trainer.reports import Figures, Tally

Handler = Callable[[Any], object]
Source = Callable[[], Iterable[Any]]


def measure(model: Model, store: Store, feeder: Feeder, reader: Source, source: str) -> Figures:
    """The cost and metrics of a reader's samples, in test mode."""
    evaluate, tally = model.evaluation(None), Tally(model.reporter)
    with reading_pass(0), reading(reader, "The test reader") as items:
        for fed in feeder.batches(items, source):
            tally.add(evaluate(store, fed.arrays), fed.size)
    return tally.figures()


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
        tally, batch_id, fed = Tally(reporter), 0, next(batches, None)
        while fed is not None:
            self._announce(BeginIteration(pass_id, batch_id, progress.steps + 1))
            report = progress.advance(self._store, fed.arrays, self._guard)
            if batch_id == 0:
                progress.passes += 1
            done = CompleteTrainOneBatch(
                pass_id, batch_id, progress.steps, fed.size, report, reporter
            )
            tally.add(report, fed.size)
            # The next batch is read while the device works, and before a handler waits for it. A
            # fault in that batch must not cost this one its event.
            fault = None
            try:
                fed = next(batches, None)
            except Exception as error:
                fault = error
            self._announce(done)
            if fault is not None:
                raise fault
            batch_id += 1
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
