"""The loop, which only steps and announces."""

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from oarlock.base.passes import reading_pass
from oarlock.parameters import IParameterPool
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import Store
from oarlock.readers.protocol import reading
from oarlock.trainer.checkpoints.keeper import Keeper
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
from oarlock.trainer.interrupts import Interrupted, InterruptGuard
from oarlock.trainer.model import Model
from oarlock.trainer.position import Phase, Position
from oarlock.trainer.progress import Progress
from oarlock.trainer.replay import Source, check_data, pass_batches
from oarlock.trainer.reports import Figures, Report, Reports, Tally
from oarlock.trainer.stepper import Stepper

Handler = Callable[[Any], object]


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

    def __init__(self, batches: Iterator[Fed], guard: InterruptGuard) -> None:
        self.upcoming: deque[Fed] = deque()
        self.fault: Exception | None = None
        self._batches = batches
        self._guard = guard

    def fill(self, count: int) -> None:
        """Read until there are `count`, or a stop is requested."""
        if count > len(self.upcoming):
            try:
                with self._guard.waiting():
                    self.upcoming.extend(islice(self._batches, count - len(self.upcoming)))
            except Interrupted:
                pass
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
    keeper: Keeper | None

    def __post_init__(self) -> None:
        self._store = store_of(self.pool)
        self._guard = InterruptGuard(saves_first=self.keeper is not None)
        self._stepper = Stepper(self.progress, self._store, self._guard)
        self._position: Position | None = None
        self._ahead = _ReadAhead(iter(()), self._guard)

    def run(self, num_passes: int) -> None:
        """Train until the passes are done, or a handler or a signal stops it."""
        try:
            with self._guard.installed(), self.progress.update.in_use():
                stopped = self._run_and_save(num_passes)
        except Exception:
            # A caller that catches this error must not thereby outlive the signal.
            if self._guard.requested:
                traceback.print_exc()
                self._guard.pass_on()
            raise
        self._guard.pass_on()
        with suppress(StopTraining):
            self._announce(EndTraining(self.progress.steps, stopped))

    def _run_and_save(self, num_passes: int) -> bool:
        """Returns whether the run was stopped early."""
        with ExitStack() as stack:
            if keeper := self.keeper:
                keeper.open()
                stack.callback(lambda: keeper.close(wait=not self._guard.hurried))
            stack.callback(self._stepper.settle)
            try:
                self._run_passes(num_passes)
            except (StopTraining, Interrupted):
                self._save()
                return True
        return False

    def _run_passes(self, num_passes: int) -> None:
        resumed = self.keeper.restore() if self.keeper else None
        self._announce(BeginTraining(num_passes, self.progress.steps))
        if self.keeper:
            self.keeper.check_states()
            if resumed:
                self._resume(self.keeper, resumed, num_passes)
        for pass_id in range(resumed.pass_id + 1 if resumed else 0, num_passes):
            self._guard.check()
            self._position = None
            self._announce(BeginPass(pass_id, self.progress.steps))
            position = Position(pass_id, self.progress.passes, Tally(self.model.reporter))
            if self.keeper:
                self.keeper.follow(position)
            self._run_pass(position)

    def _resume(self, keeper: Keeper, position: Position, num_passes: int) -> None:
        """Finish the checkpoint's pass, if it is unfinished and among those asked for."""
        goes_on = position.phase is not Phase.ENDED and position.pass_id < num_passes
        if goes_on:
            self._announce(BeginPass(position.pass_id, self.progress.steps - position.batches))
        # The checkpoint already holds what handlers did at these events the first time.
        keeper.restore(last_time=not position.begun)
        with self._guard.waiting():
            keeper.catch_up(position, self.reader)
            if not goes_on:
                check_data(position, self.reader, self.feeder)
        if goes_on:
            self._run_pass(position)

    def _run_pass(self, position: Position) -> None:
        progress, pass_id = self.progress, position.pass_id
        self._stepper.begin_pass(pass_id, position.batches)
        with ExitStack() as stack:
            with self._guard.waiting():
                batches = stack.enter_context(pass_batches(position, self.reader, self.feeder))
            self._position, self._ahead = position, _ReadAhead(batches, self._guard)
            self._train_on(self._ahead, position)
        self._stepper.finish()
        if self.test_reader is not None and position.phase is Phase.TRAINING:
            source = f"the test data after pass {pass_id}"
            with self._guard.waiting():
                tested = measure(self.model, self._store, self.feeder, self.test_reader, source)
            position.phase = Phase.TESTED
            self._announce(TestResult(*tested, pass_id, progress.steps))
        position.phase = Phase.ENDED
        self._announce(EndPass(*position.tally.figures(), pass_id, progress.steps))
        self._save()

    def _train_on(self, ahead: _ReadAhead, position: Position) -> None:
        progress, stepper, pass_id = self.progress, self._stepper, position.pass_id
        while True:
            ahead.fill(1)
            self._guard.check()
            if not ahead.upcoming:
                break
            batch_id, repeated, position.begun = position.batches, position.begun, True
            try:
                self._announce(BeginIteration(pass_id, batch_id, progress.steps + 1))
            finally:
                if repeated and self.keeper:
                    self.keeper.restore(last_time=True)
            report = stepper.advance(ahead.upcoming)
            progress.passes = max(progress.passes, position.reader_pass + 1)
            fed = ahead.upcoming.popleft()
            position.count(fed, report)
            # Reading goes on while the device works, and before a handler waits for the device.
            ahead.fill(min(stepper.batches_wanted(), self.read_ahead))
            numbers = pass_id, batch_id, progress.steps, fed.size
            self._announce(
                CompleteTrainOneBatch(*numbers, report, self.model.reporter, stepper.verify)
            )
            if self.keeper and self.keeper.is_due():
                self._save()
        if ahead.fault is not None:
            self._save()
            raise ahead.fault

    def _save(self) -> None:
        if self.keeper and self._position:
            self._stepper.finish()
            self.keeper.save(self._position, len(self._ahead.upcoming))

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
