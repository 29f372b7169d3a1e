"""The loop, which only steps and announces."""

import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from oarlock.base.leniency import LENIENT
from oarlock.parameters import IParameterPool
from oarlock.parameters.copies import CopyWatch
from oarlock.readers.protocol import ReaderLike
from oarlock.readers.splits import new_split
from oarlock.topology.compiler.graph import TopologyLike
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.recovery import Recovery
from oarlock.trainer.checkpoints.rescue import Rescue
from oarlock.trainer.checkpoints.stateful import EquationStates
from oarlock.trainer.data.cursor import Cursor, Phase
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.data.generators import random_state, set_random_state
from oarlock.trainer.data.global_batch import GlobalBatchFeeder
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
    Handler,
    StopTraining,
    TestResult,
    deliver,
)
from oarlock.trainer.metrics import MetricTotals
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.runtime.lockstep import Lockstep, Stopped
from oarlock.trainer.runtime.placement import MeshPlacement
from oarlock.trainer.runtime.signals import Interrupted, SignalGuard
from oarlock.trainer.runtime.skipping import forget_if_skipped
from oarlock.trainer.runtime.stopwatch import Stopwatch
from oarlock.trainer.session import Session
from oarlock.trainer.validation import Validation

T = TypeVar("T")


@dataclass
class Loop:
    """One process's call of `train()`, with its arguments checked."""

    session: Session
    pool: IParameterPool
    topology: TopologyLike
    feeder: Feeder
    reader: Source
    validation: Validation
    handlers: Sequence[Handler]
    read_ahead: int
    checkpointer: Checkpointer | None

    def __post_init__(self) -> None:
        placement = self.session.options.placement
        self._clock, self._store, self._group = (
            self.session.clock,
            self.session.store,
            placement.group,
        )
        self._guard = SignalGuard(self._group, saves_first=self.checkpointer is not None)
        self._executor = Executor(self.session, self._guard)
        self._split: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._lockstep: Lockstep | None = None
        if isinstance(placement, MeshPlacement) and self._group.size > 1:
            self.feeder = GlobalBatchFeeder(self.feeder, placement.dealers, self._guard)
            self._split = new_split
            saves = self.checkpointer is not None
            self._lockstep = Lockstep(self.session, placement, self._executor, self._guard, saves)
        self._copies = CopyWatch(self._store.owner)
        self._watch: Stopwatch | None = None
        self._exits = ExitStack()
        self._pass_id: int | None = None
        self._next_events: deque[BaseEvent] = deque()
        options = self.session.options
        owners = [each.owner for each in options.rule_makers]
        self._equations = EquationStates(
            owners if self.checkpointer or options.skip_nonfinite else ()
        )
        self._recovery: Recovery | None = None
        if self.checkpointer:
            self._recovery = Recovery(
                self.checkpointer, self.session, self.handlers, self._equations
            )
        self._first_step: int | None = None
        self._cursor: Cursor | None = None
        self._ahead = ReadAhead(iter(()), self._guard)

    def run(self, num_passes: int) -> None:
        """Train until the passes are done, or a handler or a signal stops it."""
        group = self._group
        with group.together(), self._exits, self._copies.installed():
            # What a checkpoint sets it to holds for this call alone.
            self._exits.callback(LENIENT.reset, LENIENT.set(LENIENT.get()))
            group.require_same("the first event", {"the number of steps so far": self._clock.steps})
            has_handlers = any(group.all_gather("the first event", bool(self.handlers)))
            self._must_agree = has_handlers and group.size > 1
            self._run_to_the_end(num_passes)

    def at_exit(self, callback: Callable[[], object]) -> None:
        """Call this when `run` ends, in any way."""
        self._exits.callback(callback)

    def note_handler(self, handler: object) -> None:
        """Have checkpoints hold its state."""
        if self.checkpointer and self._recovery:
            self.checkpointer.inner.note(handler)
            self._recovery.before_call(handler)

    def note_request(self) -> None:
        """A handler has asked for something that follows the event."""
        if self._recovery:
            self._recovery.hold()

    def test(self, reader: ReaderLike[Any] | str | None, announcer: object) -> TestResult:
        """Measure a reader for a handler, which is the `announcer` if all are to get the result."""
        name, source = self.validation.find(reader)
        result = self._tested(name, source, f"at step {self._clock.steps}", by_user=True)
        if announcer is not None:
            self.note_request()
            if not self._next_events:
                self.validation.begin_event()
            size = result.num_samples
            result._announcers = self.validation.announcers(name, source, announcer, size)
            self._next_events.append(result)
        return result

    def report_gradient_norms(self) -> None:
        """Use the step that reports them."""
        self._executor.planner.reports_norms = True

    def stopwatch(self) -> Stopwatch:
        """The call's one stopwatch, started by a handler."""
        if self._watch is None:
            self._watch = self._executor.watch = Stopwatch("handlers")
            self.at_exit(self._watch.close)
        return self._watch

    def _timing(self, part: str) -> AbstractContextManager[None]:
        return self._watch.timing(part) if self._watch else nullcontext()

    def _tested(
        self, name: str | None, reader: Source, when: str, *, by_user: bool = False
    ) -> TestResult:
        self._executor.finish()
        source = f"the test data {when}" if name is None else f"the test data {name!r} {when}"
        with self._timing("test"):
            summary = self.session.test().measure(self.feeder, reader, source, by_user=by_user)
        return TestResult(*summary, self._pass_id, self._clock.steps, name)

    def _run_to_the_end(self, num_passes: int) -> None:
        try:
            # No process may end, by a signal or an error, while the root is still writing.
            with self._guard.installed(), self._group.together():
                stopped = self._run_and_save(num_passes)
        except Exception:
            # A caller that catches this error must not thereby outlive the signal.
            if self._guard.requested:
                traceback.print_exc()
                self._guard.pass_on()
            raise
        self._guard.pass_on()
        with suppress(StopTraining):
            self._announce(EndTraining(self._clock.steps, stopped))

    def _run_and_save(self, num_passes: int) -> bool:
        """Returns whether the run was stopped early."""
        with ExitStack() as stack:
            for rule in self.session.rules:
                stack.enter_context(rule.in_use())
            if checkpointer := self.checkpointer:
                checkpointer.open()
                stack.callback(lambda: checkpointer.close(wait=not self._guard.hurried))
            if self._recovery:
                stack.callback(self._recovery.close)
            stack.callback(self._executor.settle)
            try:
                # After an error in one process, all come here, and so can still save together.
                with self._group.together():
                    return self._run_until_stopped(num_passes)
            except Exception as error:
                self._rescue(error)
                raise

    def _run_until_stopped(self, num_passes: int) -> bool:
        checkpointer = self.checkpointer
        try:
            self._run_passes(num_passes)
        except (StopTraining, Stopped, Interrupted) as stop:
            self._save()
            if checkpointer and not isinstance(stop, Interrupted):
                checkpointer.identity.note_stop()
            return True
        return checkpointer is not None and checkpointer.is_overtaken

    def _rescue(self, error: Exception) -> None:
        """An earlier step's fault may show only now. It is then the error to raise."""
        if not (self.checkpointer and self._recovery) or self._first_step is None:
            if self._lockstep:
                with suppress(Exception):
                    self._lockstep.share_late_writes()
            return
        try:
            self._executor.settle()
        except Exception as fault:
            error = fault
            raise
        finally:
            run = self.session, self.checkpointer, self._recovery
            rescue = Rescue(error, *run, self._first_step, self._executor.is_lost)
            rescue.run(self._cursor, self._save, self._lockstep)

    def _run_passes(self, num_passes: int) -> None:
        checkpointer, clock = self.checkpointer, self._clock
        resumed = checkpointer.restore() if checkpointer else None
        self._first_step = clock.steps
        self._announce(BeginTraining(num_passes, clock.steps))
        if checkpointer:
            num_passes = 0 if checkpointer.is_overtaken else num_passes
            checkpointer.check_states()
            if resumed:
                with self._split():
                    self._resume(checkpointer, resumed, num_passes)
        for pass_id in range(resumed.pass_id + 1 if resumed else 0, num_passes):
            self._guard.check()
            self._cursor, self._pass_id = None, pass_id
            self._announce(BeginPass(pass_id, clock.steps))
            cursor = Cursor(pass_id, clock.passes, MetricTotals(self.session.reporter))
            if checkpointer:
                checkpointer.follow(cursor)
            self._run_pass(cursor)

    def _resume(self, checkpointer: Checkpointer, cursor: Cursor, num_passes: int) -> None:
        """Finish the checkpoint's pass, if it is unfinished and among those asked for."""
        goes_on = cursor.phase is not Phase.ENDED and cursor.pass_id < num_passes
        self._pass_id = cursor.pass_id
        if goes_on:
            self._announce(BeginPass(cursor.pass_id, self._clock.steps - cursor.batches))
        # The checkpoint already holds what handlers did at these events the first time.
        checkpointer.restore(last_time=not cursor.begun)
        with self._guard.waiting():
            checkpointer.catch_up(cursor, self.reader)
            if not goes_on:
                check_data(cursor, self.reader, self.feeder)
        if goes_on:
            self._run_pass(cursor)

    def _run_pass(self, cursor: Cursor) -> None:
        pass_id = cursor.pass_id
        self._executor.begin_pass(pass_id, cursor.batches)
        with self._split(), ExitStack() as stack:
            with self._timing("reader"), self._guard.waiting():
                batches = stack.enter_context(pass_batches(cursor, self.reader, self.feeder))
            self._cursor, self._ahead = cursor, ReadAhead(batches, self._guard, cursor, self.feeder)
            self._finish_event(cursor)
            self._train_on(self._ahead, cursor)
        self.session.single_samples.end_pass()
        self._stepped(self._executor.end_pass)
        self._test_pass(cursor)
        cursor.phase = Phase.ENDED
        self._announce(EndPass(*cursor.totals.summary(), pass_id, self._clock.steps))
        self._save()

    def _test_pass(self, cursor: Cursor) -> None:
        readers = self.validation.readers
        due = [name for name in readers if cursor.awaits_test(name)]
        for at, name in enumerate(due):
            with (
                self._recovery.testing() if self._recovery else nullcontext(),
                self._guard.waiting(),
            ):
                tested = self._tested(name, readers[name], f"after pass {cursor.pass_id}")
            tested._announcers = None if self.validation.is_first(name, readers[name]) else ()
            cursor.count_test(due[at + 1 :])
            self._announce(tested)

    def _finish_event(self, cursor: Cursor) -> None:
        """Send the latest batch's event to the handlers that an error kept it from."""
        if self._recovery and (found := self._recovery.unfinished_batch()):
            (size, update, report, rate), session = found, self.session
            numbers = cursor.pass_id, cursor.batches - 1, self._clock.steps, size
            reading = report, session.reporter, self._executor.fetch
            rate = session.rules[0].learning_rate if rate is None else rate
            self._announce(CompleteTrainOneBatch._of_step(*numbers, *reading, rate, update))
            self._save_if_due()

    def _stepped(self, step: Callable[..., T], *arguments: Any) -> T:
        if self._equations.owners:
            self._equations.copy()
        if (recovery := self._recovery) is None:
            return step(*arguments)
        recovery.before_step()
        try:
            return step(*arguments)
        except Exception as error:
            recovery.undo_step(error)
            raise
        except Stopped:
            recovery.undo_plan()
            raise

    def _train_on(self, ahead: ReadAhead, cursor: Cursor) -> None:
        session, executor, clock, pass_id = (
            self.session,
            self._executor,
            self._clock,
            cursor.pass_id,
        )
        rules, singles = [each.unwrapped for each in session.rules], session.single_samples
        every, reporter, fetch = session.parts[0].every, session.reporter, executor.fetch
        fill = self._watch.timing("reader")(ahead.fill) if self._watch else ahead.fill
        upcoming = ahead.upcoming
        skips, lockstep = session.options.skip_nonfinite, self._lockstep
        begin_batch = lockstep.begin_batch if lockstep else self._guard.check
        while True:
            if not upcoming:
                fill(1)
            begin_batch()
            if not upcoming:
                break
            if singles.layers:
                singles.note_batch(upcoming[0].size, self.feeder.batch_size)
            batch_id, repeated, cursor.begun = cursor.batches, cursor.begun, True
            generators = random_state() if repeated else None
            try:
                self._announce(BeginIteration(pass_id, batch_id, clock.steps + 1))
            finally:
                if generators and self.checkpointer:
                    set_random_state(generators)
                    self.checkpointer.restore(last_time=True)
            for rule in rules:
                rule.note_batch(clock.steps + 1, upcoming[0].size, cursor.reader_pass)
            rate, update = rules[0].learning_rate, clock.updates // every + 1
            report = self._stepped(executor.advance, upcoming)
            if clock.passes <= cursor.reader_pass:
                clock.passes = cursor.reader_pass + 1
            batch = upcoming.popleft()
            cursor.count(batch, report)
            # Reading goes on while the device works, and before a handler waits for the device.
            # When it happens goes by the queue alone, so that a resume reads at the same moments.
            wanted = min(executor.batches_wanted(batch), self.read_ahead)
            if len(upcoming) <= wanted // 2:
                fill(wanted)
            executor.run_ahead(upcoming)
            if skips:
                forget_if_skipped(session, executor, self._equations, cursor.reader_pass)
            if lockstep and upcoming and not (self.checkpointer and self.checkpointer.is_round()):
                lockstep.go_quiet(report, upcoming[0])
            numbers = pass_id, batch_id, clock.steps, batch.size
            self._announce(
                CompleteTrainOneBatch._of_step(*numbers, report, reporter, fetch, rate, update)
            )
            self._save_if_due()
        if ahead.fault is not None:
            self._save()
            raise ahead.fault

    def _save_if_due(self) -> None:
        choose = self._roots_choice if self._lockstep else None
        if self.checkpointer and self.checkpointer.is_due(choose):
            self._save()

    def _roots_choice(self, tag: str, mine: bool) -> bool:
        assert self._lockstep is not None
        return self._lockstep.roots_choice(tag, mine, self._save_for_later)

    def _save_for_later(self, is_due: bool) -> Callable[[], None]:
        recovery, cursor = self._recovery, self._cursor
        assert recovery is not None and cursor is not None
        recovery.note_batch_end(with_states=is_due)

        def save() -> None:
            with recovery.as_at_batch_end(cursor) as states:
                self._save(states)

        return save

    def _save(self, states: Mapping[int, Any] | None = None) -> None:
        if self.checkpointer and self._cursor:
            self._executor.finish()
            with self._timing("checkpoint"):
                self.checkpointer.save(self._cursor, len(self._ahead.upcoming), states or {})

    def _announce(self, event: BaseEvent) -> None:
        """Deliver the event. What a handler does in one process holds for all."""
        if not (self.handlers or self._must_agree):
            return
        recovery = self._recovery
        try:
            stops = self._agree(event) if self._must_agree else self._deliver(event)
        except Exception as error:
            if recovery:
                recovery.step_back(error, event, self._cursor)
            raise
        if recovery:
            stops = stops or recovery.owes_stop(event)
            recovery.delivered(event)
        if stops:
            raise StopTraining

    def _agree(self, event: BaseEvent) -> bool:
        assert self._lockstep is not None
        with new_split():
            stops = self._lockstep.agree_on_event(event, lambda: self._deliver(event))
        if isinstance(event, BeginTraining):
            # The norms are part of the program, and often only the root has the log that asks.
            asked = self._executor.planner.reports_norms
            if any(self._group.all_gather("the first event", asked)):
                self.report_gradient_norms()
        return stops

    def _deliver(self, event: BaseEvent) -> bool:
        """Also any events that its handlers ask for. Returns whether one has asked to stop."""
        if self._watch:
            self._watch.switch("handlers")
        self._copies.active = True
        recovery = self._recovery
        stop = deliver(event, self, recovery.turns(event) if recovery else self.handlers)
        while self._next_events:
            handlers = recovery.everyone() if recovery else self.handlers
            stop = deliver(self._next_events.popleft(), self, handlers) or stop
        self._copies.finish()
        if self._watch:
            self._watch.switch("step")
        return stop is not None
