"""Taking steps one at a time, while the device runs ahead and its results are checked behind."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import jax
import numpy as np

from oarlock.backend.cpu.huge_pages import move_to_huge_pages
from oarlock.backend.device import is_cpu
from oarlock.backend.native.memory import keep_scratch
from oarlock.base.errors import DivergenceError
from oarlock.base.shards import is_spread
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import HALTED, Numbers, Report, Transfer
from oarlock.trainer.rules.base import Arrays
from oarlock.trainer.rules.host import is_computed
from oarlock.trainer.runtime.dispatch import Dispatch, Dispatcher, SingleStep
from oarlock.trainer.runtime.divergence import blame
from oarlock.trainer.runtime.failures import located
from oarlock.trainer.runtime.planner import Planner
from oarlock.trainer.runtime.signals import SignalGuard
from oarlock.trainer.runtime.speculation import LONGEST_BURST, Burst, plans_from, suits_bursts
from oarlock.trainer.runtime.stopwatch import Stopwatch
from oarlock.trainer.session import Session
from oarlock.trainer.step.program import Plan, halted_report, rule_state_after
from oarlock.trainer.step.state import Batch, TrainState

if TYPE_CHECKING:
    from oarlock.trainer.runtime.lockstep import Lockstep

# After so many undisturbed steps, a whole burst that is thrown away costs little beside them.
_LONG_CALM = 3 * LONGEST_BURST
# Moving a table takes as long as copying it, which a call of only a few steps would not win back.
_STEPS_BEFORE_HUGE_PAGES = 32
_MOST_READ_AHEAD = 64 << 20

Held = tuple[TrainState, Arrays]
"""A state with its weights, and the frozen ones."""


class _BadBatch(BaseException):
    """Keeps a rule on the host, which may have a state of its own, from a batch to be skipped."""


class Executor:
    """The steps of one `train()` call.

    From its first step on it has the state checked out, and what it holds may lag behind the clock
    or not be known to be finite. Any use of the pool, also by another trainer, calls `settle`.

    Attributes:
        speculates: Whether small models run in bursts.
        watch: Counts the waits for a report as the step's time, whoever waits.
        is_lost: A step has failed on the device, and taken the donated weights with it.
        lockstep: With several processes, what each step goes through.
    """

    speculates: ClassVar[bool] = True

    def __init__(self, session: Session, guard: SignalGuard) -> None:
        self.planner = Planner(session)
        self.watch: Stopwatch | None = None
        self.is_lost = False
        self.lockstep: Lockstep | None = None
        self._session, self._clock, self._store = session, session.clock, session.store
        self._guard = guard
        self._dispatcher = Dispatcher(session)
        self._state: TrainState | None = None
        self._frozen: Arrays = {}
        self._batch: Batch = []
        self._source: HostBatch | None = None
        placement = session.options.placement
        self._send = None if placement.is_one_device and is_cpu() else placement.sent
        # The next batch, and its arrays on their way to the devices.
        self._sent: tuple[HostBatch, Batch] | None = None
        self._burst: Burst | None = None
        self._in_bursts: dict[int, bool] = {}
        # For how many steps no one has touched the weights, and each plan was as predicted.
        self._calm_steps = 0
        self._single_steps = 0
        self._unchecked: deque[Dispatch] = deque()
        # The error of a step that was undone after it had been announced, and that step.
        self._fault: Exception | None = None
        self._faulty_step = 0
        self._pass_id = self._steps_before_pass = 0

    def begin_pass(self, pass_id: int, batches_done: int) -> None:
        """Note where the next step stands, for errors."""
        self._pass_id, self._steps_before_pass = pass_id, self._clock.steps - batches_done

    def batches_wanted(self, batch: HostBatch) -> int:
        """How many to read beyond this one: the rest of a burst that it starts, and the next.

        Several processes agree on as many in one exchange.
        """
        if self.lockstep:
            size = sum(each.nbytes for each in jax.tree.leaves(list(batch.arrays)))
            return max(1, min(2 * LONGEST_BURST - 1, _MOST_READ_AHEAD // max(size, 1)))
        return 2 * LONGEST_BURST - 1 if self._runs_in_bursts(batch) else 1

    def advance(self, upcoming: Sequence[HostBatch]) -> Report:
        """Take the step on the first of `upcoming`, and return its report without waiting for it.

        The others are the batches that later calls are likely to bring. If it raises, the
        pool and the state are as they were.
        """
        with self._store.lock:
            self._check_earlier_steps()
            self._source, number = upcoming[0], self._clock.steps + 1
            sent, self._sent = self._sent, None
            self._batch = sent[1] if sent and sent[0] is self._source else self._source.arrays
            try:
                if not self.lockstep:
                    return self._take(self.planner.plan(self._run_to), upcoming)
                with self.lockstep.planning():
                    plan = self.planner.plan(self._run_to)
                return self.lockstep.step(plan, upcoming[0], lambda: self._take(plan, upcoming))
            except _BadBatch:
                return self._report_alone()
            except Exception as error:
                self._raise_at(number, error)

    def take_if(self, plan: Plan, counts: Callable[[Report], bool]) -> Report | None:
        """Inside `advance`, take a step that may turn out to have been voted down."""
        with self._guard, self._holding() as state:
            self._state, transfer = self._dispatcher.step(plan, state, self._frozen, self._batch)
            is_taken = counts(Report(transfer))
            return self._count(self._clock.steps + 1, plan, state, transfer) if is_taken else None

    def run_for_nothing(self, plan: Plan, batch: HostBatch) -> None:
        """Join a step that is voted down."""
        with self._store.lock, self._guard, self._holding() as state:
            try:
                self._state, _ = self._dispatcher.step(plan, state, self._frozen, batch.arrays)
            except Exception as error:
                self._raise_at(self._clock.steps + 1, error)

    def held(self) -> Held | None:
        """What the latest step has left, unless the pool has it back."""
        return None if self._state is None else (self._state, self._frozen)

    def run_aside(self, plan: Plan, batch: HostBatch, held: Held, *, may_hang: bool) -> None:
        """As `run_for_nothing`, on copies of the weights in `held`, so that the pool is left alone.

        If it `may_hang`, the rules' states are copied too.
        """
        self.settle()
        session, (latest, frozen) = self._session, held
        state = session.get_state()
        if may_hang:
            state = jax.tree.map(lambda it: it.copy(), state)
        weights = latest.params, latest.buffers
        params, buffers = jax.tree.map(lambda it: it if is_spread(it) else it.copy(), weights)
        state = state._replace(params=params, buffers=buffers)
        with nullcontext() if may_hang else self._guard:
            try:
                new, _ = self._dispatcher.step(plan, state, frozen, batch.arrays, offers=False)
            except Exception as error:
                if may_hang or not _is_donated(state):
                    raise
                raise self._lose(self._clock.steps + 1, error, batch) from None
            if not may_hang:
                session.set_state(new)
        session.options.placement.group.note_change()

    def verify_latest(self) -> None:
        """Wait for the latest step. If it was not finite, skip it or raise."""
        self._verify(self._clock.steps)

    def run_ahead(self, upcoming: Sequence[HostBatch]) -> None:
        """Between a step and its event, with the batches that come next."""
        burst = self._burst
        if burst and burst.used == 1 and self._calm_steps >= _LONG_CALM:
            # An error comes again when its own step is taken.
            with suppress(Exception):
                burst.start_successor(upcoming, self.planner.predict)
        elif self._send and upcoming:
            with suppress(jax.errors.JaxRuntimeError):
                self._sent = upcoming[0], self._send(upcoming[0].arrays)

    def end_pass(self) -> None:
        """After a whole pass's batches. This applies a window that is not full."""
        self.finish()
        if self._clock.pending:
            with self._store.lock:
                self._source, self._batch = None, []
                try:
                    plan = self.planner.plan(self._run_to, ends_window=True)
                    with self._guard, self._holding() as state:
                        self._step(plan, state, self._clock.steps)
                except Exception as error:
                    self._raise_at(self._clock.steps, error)
            self.finish()

    def fetch(self, report: Report, step: int) -> Numbers:
        """The numbers of a step, which must have been finite. This waits for the device."""
        try:
            if self.watch:
                with self.watch.timing("step"):
                    report.fetch()
            numbers = report.fetch()
        except jax.errors.JaxRuntimeError:
            self._verify(step)
            raise
        if numbers[0][HALTED]:
            self._verify(step)
        return numbers

    def settle(self) -> None:
        """Bring the pool and the session to exactly the clock's step, known to be finite."""
        with self._store.lock:
            if self._state is not None:
                # Each part can be run again, so an interrupt between them loses nothing.
                self._verify(self._clock.steps)
            if self._state is not None:
                self._end_burst()
                with self._guard:
                    self._check_in(self._state)

    def finish(self) -> None:
        """Settle, and raise a step's error again that a handler has caught."""
        with self._store.lock:
            # This is a use of the pool, of which `lockstep` would not hear after settling.
            self._store.make_current()
            self.settle()
        if self._fault:
            raise self._fault

    @contextmanager
    def _holding(self) -> Iterator[TrainState]:
        """A block that uses the latest state as it is, without waiting for the device."""
        self._end_burst()
        if self._state is None:
            self._state, self._frozen = self._session.check_out(self._store)
            keep_scratch()
        try:
            yield self._state
        finally:
            self._store.before_next_use(self.settle)

    def _check_in(self, state: TrainState) -> None:
        self._store.before_next_use(None)
        self._state, self._frozen = None, {}
        self._unchecked.clear()
        self._session.check_in(self._store, state)

    def _take(self, plan: Plan, upcoming: Sequence[HostBatch]) -> Report:
        clock, batch, burst = self._clock, upcoming[0], self._burst
        expected = burst is not None and burst.expects(plan)
        self._calm_steps = self._calm_steps + 1 if expected else 0
        with self._guard:
            if burst is not None and expected:
                if burst.used == burst.length and burst.successor:
                    self._burst, burst.successor = burst.successor, None
                    burst = self._burst
                    self._unchecked.append(burst)
                if burst.has_next(batch):
                    return self._next_of(burst)
            if self._state is not None and burst is None and not self._runs_in_bursts(batch):
                return self._step(plan, self._state, clock.steps + 1)
            with self._holding() as state:
                if self._runs_in_bursts(batch) and not is_computed(plan.arrays):
                    return self._start_burst(plan, state, upcoming)
                return self._step(plan, state, clock.steps + 1)

    def _raise_at(self, number: int, error: Exception) -> NoReturn:
        """An earlier step's fault comes first, since this error may follow from it."""
        self._verify(self._clock.steps)
        if error is self._fault:
            raise error
        if self._burst is None and _is_donated(self._state):
            raise self._lose(number, error, self._source)
        raise located(error, self._place(number), self._source)

    def _step(self, plan: Plan, state: TrainState, number: int) -> Report:
        self._single_steps += 1
        if self._single_steps == _STEPS_BEFORE_HUGE_PAGES:
            move_to_huge_pages(
                it for part in self._session.parts for it in part.tables.arrays(state)
            )
        self._state, transfer = self._dispatcher.step(plan, state, self._frozen, self._batch)
        return self._count(number, plan, state, transfer)

    def _report_alone(self) -> Report:
        """In place of a step that would be halted."""
        plan = self.planner.without_updates()
        with self._guard, self._holding() as state:
            numbers = self._dispatcher.call(halted_report, plan, state, self._frozen, self._batch)
            transfer = Transfer(numbers, self._dispatcher.norms(plan.program))
            return self._count(self._clock.steps + 1, plan, state, transfer)

    def _count(self, number: int, plan: Plan, state: TrainState, transfer: Transfer) -> Report:
        clock = self._clock
        before = clock.updates, clock.pending
        self._unchecked.append(SingleStep(number, *before, plan, self._source, state, transfer))
        waits = self._session.options.accumulate > 1 and plan.program.stages[0].update is None
        clock.steps, clock.updates = number, clock.updates + (not waits)
        clock.pending = clock.pending + 1 if waits else 0
        return Report(transfer)

    def _start_burst(self, plan: Plan, state: TrainState, upcoming: Sequence[HostBatch]) -> Report:
        clock, length = self._clock, min(self._burst_length(), len(upcoming))
        plans = plans_from(plan, clock.updates + 1, length, self.planner.predict)
        start = state, self._frozen, clock.steps + 1, clock.updates
        try:
            self._burst = Burst(self._dispatcher, *start, plans, upcoming)
        except Exception:
            if length == 1:
                raise
            # A rule's callback may have raised at a later step.
            self._calm_steps = 0
            return self._start_burst(plan, state, upcoming)
        self._unchecked.append(self._burst)
        return self._next_of(self._burst)

    def _next_of(self, burst: Burst) -> Report:
        self._clock.steps += 1
        self._clock.updates += 1
        return burst.use_next()

    def _end_burst(self) -> None:
        """Drop what was computed beyond the steps that count."""
        if self._burst is not None:
            self._state, self._burst = self._burst.after(self._burst.used), None

    def _run_to(self, plan: Plan) -> tuple[Any, Any]:
        """For a rule on the host: its state before and after the last stage of a plan."""
        if self.lockstep:
            self.lockstep.speak_up()
        self.finish()
        with self._guard, self._holding() as state:
            inputs = plan, state, self._frozen, self._batch
            after, is_bad = self._dispatcher.call(rule_state_after, *inputs)
            if self._batch and is_bad:
                raise _BadBatch
            before = state.opt_states[len(plan.program.stages) - 1]
            return self._session.options.placement.readable(before), after

    def _check_earlier_steps(self) -> None:
        oldest = self._unchecked[0] if self._unchecked else None
        if oldest and self._clock.steps >= oldest.first + oldest.patience:
            self._verify(oldest.first + oldest.used - 1)
        elif self._fault:
            raise self._fault

    def _verify(self, step: int) -> None:
        """If a step up to this one went wrong, go back to before it, and skip it or raise."""
        with self._store.lock:
            while not self._fault and self._unchecked and self._unchecked[0].first <= step:
                dispatch = self._unchecked[0]
                try:
                    bad = dispatch.first_bad()
                except jax.errors.JaxRuntimeError as error:
                    with self._guard:
                        self._give_up(dispatch, error)
                    break
                if bad is not None and bad < dispatch.used:
                    if dispatch.first + bad > step:
                        return
                    with self._guard:
                        self._go_back(dispatch, bad)
                elif dispatch is self._burst:
                    return
                else:
                    self._unchecked.popleft()
            if self._fault and self._faulty_step <= step:
                raise self._fault

    def _go_back(self, dispatch: Dispatch, bad: int) -> None:
        session, clock, frozen = self._session, self._clock, self._frozen
        number, (plan, batch) = dispatch.first + bad, dispatch.inputs(bad)
        state = self._rewind(dispatch, bad)
        skipped = clock.skipped if clock.last_skipped == clock.steps else 0
        if batch and skipped < session.options.skip_nonfinite:
            clock.steps, clock.last_skipped, clock.skipped = number, number, skipped + 1
            dispatch.transfer.mark_skipped(bad)
            return
        clock.skipped = 0
        session.drop_window()
        before = state._replace(step=np.uint32(clock.steps))
        cause = blame(
            session,
            state.params | state.buffers | frozen,
            lambda function: self._dispatcher.call(function, plan, before, frozen, batch),
        )
        after = f", after {skipped} skipped in a row" if skipped else ""
        self._faulty_step = number
        self._fault = DivergenceError(
            f"Training diverged in {self._place(number)}{after}: {cause}. The weights and the "
            "optimizer are as they were before that batch. Check the data, lower the learning "
            "rate, or set clip_norm.",
            self._pass_id,
            clock.steps - self._steps_before_pass,
            number,
        )

    def _rewind(self, dispatch: Dispatch, count: int) -> TrainState:
        """Keep just so many of the steps of the oldest unchecked dispatch."""
        clock, state = self._clock, self._state
        # Halted single steps changed nothing, so the first burst still started from good values.
        burst = next((each for each in self._unchecked if isinstance(each, Burst)), None)
        if burst is not None:
            state = burst.after(count if burst is dispatch else 0)
        assert state is not None
        clock.steps, clock.updates = dispatch.first + count - 1, dispatch.updates_before + count
        clock.pending, self._burst = dispatch.pending_before, None
        self._check_in(state)
        return state

    def _give_up(self, dispatch: Dispatch, error: Exception) -> None:
        """The device has failed in the middle of a dispatch."""
        number, batch = dispatch.first, None
        place = f"or soon after {self._place(number)}"
        if isinstance(dispatch, SingleStep):
            if _is_donated(dispatch.before):
                self._lose(number, error, dispatch.batch)
                return
            # All that was dispatched later has started from this step's results.
            self._unchecked.clear()
            self._state, place, batch = dispatch.before, self._place(number), dispatch.batch
        self._rewind(dispatch, 0)
        self._fault, self._faulty_step = located(error, place, batch), number

    def _lose(self, number: int, error: Exception, batch: HostBatch | None) -> Exception:
        self._store.before_next_use(None)
        self._state, self._frozen, self._burst = None, {}, None
        self._unchecked.clear()
        self._clock.steps = number - 1
        self._session.lose_state()
        self._fault = located(error, self._place(number), batch, is_lost=True)
        self._faulty_step, self.is_lost = number, True
        return self._fault

    def _place(self, number: int) -> str:
        return f"pass {self._pass_id}, batch {number - 1 - self._steps_before_pass} (step {number})"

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


def _is_donated(state: TrainState | None) -> bool:
    return any(isinstance(it, jax.Array) and it.is_deleted() for it in jax.tree.leaves(state))
