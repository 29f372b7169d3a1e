"""Taking steps one at a time, while the device runs ahead and its results are checked behind."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from oarlock.backend.cpu.huge_pages import move_to_huge_pages
from oarlock.base.errors import DivergenceError
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Numbers, Report
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.rules.host import is_computed
from oarlock.trainer.runtime.dispatch import Dispatch, Dispatcher, SingleStep
from oarlock.trainer.runtime.divergence import blame
from oarlock.trainer.runtime.planner import Planner
from oarlock.trainer.runtime.signals import SignalGuard
from oarlock.trainer.runtime.speculation import LONGEST_BURST, Burst, plans_from, suits_bursts
from oarlock.trainer.runtime.stopwatch import Stopwatch
from oarlock.trainer.session import Session
from oarlock.trainer.step.program import Plan, rule_state_after
from oarlock.trainer.step.state import Batch, TrainState

# After so many undisturbed steps, a whole burst that is thrown away costs little beside them.
_LONG_CALM = 3 * LONGEST_BURST
# Moving a table takes as long as copying it, which a call of only a few steps would not win back.
_STEPS_BEFORE_HUGE_PAGES = 32


class Executor:
    """The steps of one `train()` call.

    From its first step on it has the state checked out, and what it holds may lag behind the clock
    or not be known to be finite. Any use of the pool, also by another trainer, calls `settle`.

    Attributes:
        speculates: Whether small models run in bursts.
        watch: Counts the waits for a report as the step's time, whoever waits.
    """

    speculates: ClassVar[bool] = True

    def __init__(self, session: Session, guard: SignalGuard) -> None:
        self.planner = Planner(session)
        self.watch: Stopwatch | None = None
        self._session, self._clock, self._store = session, session.clock, session.store
        self._guard = guard
        self._dispatcher = Dispatcher(session)
        self._state: TrainState | None = None
        self._frozen: Arrays = {}
        self._batch: Batch = []
        self._burst: Burst | None = None
        self._in_bursts: dict[int, bool] = {}
        # For how many steps no one has touched the weights, and each plan was as predicted.
        self._calm_steps = 0
        self._single_steps = 0
        self._unchecked: deque[Dispatch] = deque()
        self._fault: DivergenceError | None = None
        self._pass_id = self._steps_before_pass = 0

    def begin_pass(self, pass_id: int, batches_done: int) -> None:
        """Note where the next step stands, for errors."""
        self._pass_id, self._steps_before_pass = pass_id, self._clock.steps - batches_done

    def batches_wanted(self, batch: HostBatch) -> int:
        """How many to read beyond this one: the rest of a burst that it starts, and the next."""
        return 2 * LONGEST_BURST - 1 if self._runs_in_bursts(batch) else 1

    def advance(self, upcoming: Sequence[HostBatch]) -> Report:
        """Take the step on the first of `upcoming`, and return its report without waiting for it.

        The others are the batches that later calls are likely to bring. If the update equation
        raises, the pool and the state are as they were.
        """
        clock, batch = self._clock, upcoming[0]
        with self._store.lock:
            self._check_earlier_steps()
            self._batch = batch.arrays
            plan = self.planner.plan(self._run_to)
            burst = self._burst
            expected = burst is not None and burst.expects(plan)
            self._calm_steps = self._calm_steps + 1 if expected else 0
            with self._guard:
                if burst is not None and expected:
                    if burst.used == burst.length and burst.successor:
                        self._burst, burst.successor = burst.successor, None
                        burst = self._burst
                        self._unchecked.append(burst)
                    if burst.has_next(batch):
                        clock.steps = clock.updates = clock.steps + 1
                        return burst.use_next()
                if self._state is not None and burst is None and not self._runs_in_bursts(batch):
                    return self._step(plan, self._state, clock.steps + 1)
                with self._holding() as state:
                    if self._runs_in_bursts(batch) and not is_computed(plan.arrays):
                        return self._start_burst(plan, state, upcoming)
                    return self._step(plan, state, clock.steps + 1)

    def run_ahead(self, upcoming: Sequence[HostBatch]) -> None:
        """Between a step and its event, with the batches that come next."""
        burst = self._burst
        if burst and burst.used == 1 and self._calm_steps >= _LONG_CALM:
            burst.start_successor(upcoming, self.planner.predict)

    def end_pass(self) -> None:
        """After a whole pass's batches. This applies a window that is not full."""
        self.finish()
        if self._clock.pending:
            with self._store.lock:
                self._batch = []
                plan = self.planner.plan(self._run_to, ends_window=True)
                with self._guard, self._holding() as state:
                    self._step(plan, state, self._clock.steps)
            self.finish()

    def fetch(self, report: Report, step: int) -> Numbers:
        """The numbers of a step, which must have been finite. This waits for the device."""
        if self.watch:
            with self.watch.timing("step"):
                report.fetch()
        numbers = report.fetch()
        if numbers[0][-1]:
            self._verify(step)
        return numbers

    def settle(self) -> None:
        """Bring the pool and the session to exactly the clock's step, known to be finite."""
        with self._store.lock:
            if self._state is not None:
                # Each part can be run again, so an interrupt between them loses nothing.
                self._end_burst()
                self._verify(self._clock.steps)
                with self._guard:
                    self._check_in(self._state)

    def finish(self) -> None:
        """Settle, and raise a divergence again that a handler has caught."""
        self.settle()
        if self._fault:
            raise self._fault

    @contextmanager
    def _holding(self) -> Iterator[TrainState]:
        """A block that uses the latest state as it is, without waiting for the device."""
        self._end_burst()
        if self._state is None:
            self._state, self._frozen = self._session.check_out(self._store)
        try:
            yield self._state
        finally:
            self._store.before_next_use(self.settle)

    def _check_in(self, state: TrainState) -> None:
        self._store.before_next_use(None)
        self._state, self._frozen = None, {}
        self._session.check_in(self._store, state)

    def _step(self, plan: Plan, state: TrainState, number: int) -> Report:
        clock = self._clock
        self._single_steps += 1
        if self._single_steps == _STEPS_BEFORE_HUGE_PAGES:
            move_to_huge_pages(
                it for part in self._session.parts for it in part.tables.arrays(state)
            )
        self._state, transfer = self._dispatcher.step(plan, state, self._frozen, self._batch)
        self._unchecked.append(SingleStep(number, clock.updates, plan, self._batch, transfer))
        waits = state.window is not None and plan.program.stages[0].update is None
        clock.steps, clock.updates = number, clock.updates + (not waits)
        clock.pending = clock.pending + 1 if waits else 0
        return Report(transfer)

    def _start_burst(self, plan: Plan, state: TrainState, upcoming: Sequence[HostBatch]) -> Report:
        first, length = self._clock.steps + 1, min(self._burst_length(), len(upcoming))
        plans = plans_from(plan, first, length, self.planner.predict)
        self._burst = Burst(self._dispatcher, state, self._frozen, first, plans, upcoming)
        self._unchecked.append(self._burst)
        self._clock.steps = self._clock.updates = first
        return self._burst.use_next()

    def _end_burst(self) -> None:
        """Drop what was computed beyond the steps that count."""
        if self._burst is not None:
            self._state, self._burst = self._burst.after(self._burst.used), None

    def _run_to(self, plan: Plan) -> tuple[Any, Any]:
        """For a rule on the host: its state before and after the last stage of a plan."""
        self.finish()
        with self._guard, self._holding() as state:
            after = self._dispatcher.call(rule_state_after, plan, state, self._frozen, self._batch)
            before = state.opt_states[len(plan.program.stages) - 1]
            return self._session.options.placement.readable(before), after

    def _check_earlier_steps(self) -> None:
        oldest = self._unchecked[0] if self._unchecked else None
        if oldest and self._clock.steps >= oldest.first + oldest.patience:
            self._verify(oldest.first + oldest.used - 1)
        elif self._fault:
            raise self._fault

    def _verify(self, step: int) -> None:
        """Raise DivergenceError if a step up to this one went wrong, and go back to before it."""
        with self._store.lock:
            while not self._fault and self._unchecked and self._unchecked[0].first <= step:
                dispatch = self._unchecked[0]
                bad = dispatch.first_bad()
                if bad is not None and bad < dispatch.used:
                    if dispatch.first + bad > step:
                        return
                    with self._guard:
                        self._go_back(dispatch, bad)
                elif dispatch is self._burst:
                    return
                else:
                    self._unchecked.popleft()
            if self._fault and self._fault.step <= step:
                raise self._fault

    def _go_back(self, dispatch: Dispatch, bad: int) -> None:
        session, clock, frozen, state = self._session, self._clock, self._frozen, self._state
        # Halted single steps changed nothing, so the first burst still started from good values.
        burst = next((each for each in self._unchecked if isinstance(each, Burst)), None)
        if burst is not None:
            state = burst.after(bad if burst is dispatch else 0)
        assert state is not None
        number = dispatch.first + bad
        clock.steps, clock.updates = number - 1, dispatch.updates_before + bad
        self._burst = None
        self._unchecked.clear()
        self._check_in(state)
        session.drop_window()

        plan, batch = dispatch.inputs(bad)
        before = state._replace(step=np.uint32(clock.steps))
        cause = blame(
            session,
            state.params | state.buffers | frozen,
            lambda function: self._dispatcher.call(function, plan, before, frozen, batch),
        )
        batch_id = clock.steps - self._steps_before_pass
        self._fault = DivergenceError(
            f"Training diverged in pass {self._pass_id}, batch {batch_id} (step {number}): "
            f"{cause}. The weights and the optimizer are as they were before that batch. Check the "
            "data, lower the learning rate, or set clip_norm.",
            self._pass_id,
            batch_id,
            number,
        )

    def _runs_in_bursts(self, batch: HostBatch) -> bool:
        if batch.size not in self._in_bursts:
            session, options = self._session, self._session.options
            self._in_bursts[batch.size] = (
                self.speculates
                and options.placement.is_one_device
                and options.accumulate == 1
                and options.gradient is None
                and all(rule.unwrapped.keeps_state_types for rule in session.rules)
                and suits_bursts(session.graph, batch)
            )
        return self._in_bursts[batch.size]

    def _burst_length(self) -> int:
        """No longer than things have been calm, so at most half of the work is thrown away."""
        return max(1, min(self._calm_steps, LONGEST_BURST))
