"""The loop, which only steps and announces."""

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from oarlock.base.errors import ArgumentError
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.readers.protocol import ReaderLike, as_reader
from oarlock.topology.compiler.graph import TopologyLike
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.data.cursor import Phase, Position
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.data.read_ahead import ReadAhead
from oarlock.trainer.data.replay import Source, check_data, pass_batches
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    EndTraining,
    Reading,
    StopTraining,
    TestResult,
    deliver,
)
from oarlock.trainer.metrics import MetricTotals
from oarlock.trainer.progress import Progress
from oarlock.trainer.runtime.executor import Stepper
from oarlock.trainer.runtime.model import Model
from oarlock.trainer.runtime.signals import Interrupted, InterruptGuard
from oarlock.trainer.runtime.stopwatch import Stopwatch, TimedReport
from oarlock.trainer.runtime.window_stepper import WindowStepper

Handler = Callable[[Any], object]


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
    keeper: Checkpointer | None
    topology: TopologyLike

    def __post_init__(self) -> None:
        self._placement = self.progress.step.placement
        self._store = self._placement.holding(store_of(self.pool))
        self._guard = self._make_guard()
        kind = Stepper if self.progress.window is None else WindowStepper
        self._stepper = kind(self.progress, self._store, self._guard)
        self.progress.step = self.progress.step.with_norms(False)
        self._watch: Stopwatch | None = None
        self._exits = ExitStack()
        self._pass_id: int | None = None
        self._next_events: deque[BaseEvent] = deque()
        self._position: Position | None = None
        self._ahead = ReadAhead(iter(()), self._guard)

    def run(self, num_passes: int) -> None:
        """Train until the passes are done, or a handler or a signal stops it."""
        with self._exits:
            self._run_to_the_end(num_passes)

    def at_exit(self, callback: Callable[[], object]) -> None:
        """Call this when `run` ends, in any way."""
        self._exits.callback(callback)

    def averaged(self) -> ParameterPool | None:
        """A copy of the averaged weights, if there are any."""
        weights = self.progress.averaged(self._store)
        return None if weights is None else weights.pool()

    def test(self, reader: ReaderLike[Any] | None, announce: bool) -> TestResult:
        """Measure a reader for a handler."""
        source = self.test_reader if reader is None else as_reader(reader)
        if source is None:
            raise ArgumentError("There is no reader to test on. Give one, or a test_data_reader.")
        result = self._tested(source, f"the test data at step {self.progress.steps}", by_user=True)
        if announce:
            self._next_events.append(result)
        return result

    def report_gradient_norms(self) -> None:
        """Use the step that reports them."""
        self.progress.step = self.progress.step.with_norms(True)

    def stopwatch(self) -> Stopwatch:
        """The call's one stopwatch, started by a handler."""
        if self._watch is None:
            self._watch = Stopwatch("handlers")
            self.at_exit(self._watch.close)
        return self._watch

    def _make_guard(self) -> InterruptGuard:
        return InterruptGuard(saves_first=self.keeper is not None)

    def _timing(self, part: str) -> AbstractContextManager[None]:
        return self._watch.timing(part) if self._watch else nullcontext()

    def _tested(self, reader: Source, source: str, *, by_user: bool = False) -> TestResult:
        self._stepper.finish()
        weights = self.progress.averaged(self._store) or self._store
        with self._timing("test"):
            figures = self._placement.measure(
                self.model, weights, self.feeder, reader, source, by_user=by_user
            )
        return TestResult(*figures, self._pass_id, self.progress.steps)

    def _run_to_the_end(self, num_passes: int) -> None:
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
            self._position, self._pass_id = None, pass_id
            self._announce(BeginPass(pass_id, self.progress.steps))
            position = Position(pass_id, self.progress.passes, MetricTotals(self.model.reporter))
            if self.keeper:
                self.keeper.follow(position)
            self._run_pass(position)

    def _resume(self, keeper: Checkpointer, position: Position, num_passes: int) -> None:
        """Finish the checkpoint's pass, if it is unfinished and among those asked for."""
        goes_on = position.phase is not Phase.ENDED and position.pass_id < num_passes
        self._pass_id = position.pass_id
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
            with self._timing("reader"), self._guard.waiting():
                batches = stack.enter_context(pass_batches(position, self.reader, self.feeder))
            self._position, self._ahead = position, ReadAhead(batches, self._guard)
            self._train_on(self._ahead, position)
        self._stepper.end_pass()
        if self.test_reader is not None and position.phase is Phase.TRAINING:
            with self._guard.waiting():
                tested = self._tested(self.test_reader, f"the test data after pass {pass_id}")
            position.phase = Phase.TESTED
            self._announce(tested)
        position.phase = Phase.ENDED
        self._announce(EndPass(*position.tally.figures(), pass_id, progress.steps))
        self._save()

    def _train_on(self, ahead: ReadAhead, position: Position) -> None:
        progress, stepper, pass_id = self.progress, self._stepper, position.pass_id
        step, update, watch = progress.step, progress.update, self._watch
        norms = step.trained if step.settings.gradient_norms else None
        reading = Reading(self.model.reporter, stepper.verify, norms)
        fill = watch.timing("reader")(ahead.fill) if watch else ahead.fill
        upcoming = ahead.upcoming
        while True:
            if not upcoming:
                fill(1)
            self._guard.check()
            if not upcoming:
                break
            batch_id, repeated, position.begun = position.batches, position.begun, True
            try:
                self._announce(BeginIteration(pass_id, batch_id, progress.steps + 1))
            finally:
                if repeated and self.keeper:
                    self.keeper.restore(last_time=True)
            update.note_batch(progress.steps + 1, upcoming[0].size, position.reader_pass)
            rate, number = update.learning_rate, progress.updates + 1
            report = stepper.advance(upcoming)
            if progress.passes <= position.reader_pass:
                progress.passes = position.reader_pass + 1
            fed = upcoming.popleft()
            position.count(fed, report)
            # Reading goes on while the device works, and before a handler waits for the device.
            if wanted := stepper.batches_wanted():
                fill(min(wanted, self.read_ahead))
                stepper.run_ahead(upcoming)
            numbers = pass_id, batch_id, progress.steps, fed.size
            shown = TimedReport(report, watch) if watch else report
            self._announce(CompleteTrainOneBatch(*numbers, shown, reading, rate, number))
            if self.keeper and self.keeper.is_due():
                self._save()
        if ahead.fault is not None:
            self._save()
            raise ahead.fault

    def _save(self) -> None:
        if self.keeper and self._position:
            self._stepper.finish()
            with self._timing("checkpoint"):
                self.keeper.save(self._position, len(self._ahead.upcoming))

    def _announce(self, event: BaseEvent) -> None:
        """Deliver the event, and any that its handlers have asked for, before a stop."""
        if self._watch:
            self._watch.switch("handlers")
        stop = deliver(event, self, self.handlers)
        while self._next_events:
            stop = deliver(self._next_events.popleft(), self, self.handlers) or stop
        if self._watch:
            self._watch.switch("step")
        if stop is not None:
            raise stop
