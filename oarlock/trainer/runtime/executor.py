"""Taking steps one at a time, while the device runs ahead and its results are checked behind."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from oarlock.backend.cpu.huge_pages import move_to_huge_pages
from oarlock.base.errors import DivergenceError
from oarlock.parameters.store import Store
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Report, Reports
from oarlock.trainer.progress import Progress
from oarlock.trainer.rules.base import Arrays, Compiled, Computed
from oarlock.trainer.runtime.divergence import Dispatch, SingleStep, blame
from oarlock.trainer.runtime.signals import InterruptGuard
from oarlock.trainer.runtime.speculation import LONGEST_BURST, Burst, keep_heap_warm, runs_in_bursts

# After so many undisturbed steps, a whole burst that is thrown away costs little beside them.
_LONG_CALM = 3 * LONGEST_BURST
# Moving a table takes as long as copying it, which a call of only a few steps would not win back.
_STEPS_BEFORE_HUGE_PAGES = 32


class Stepper:
    """The steps of one `train()` call.

    The pool and the update's state may lag behind `progress.steps`, or hold results that are not
    yet known to be finite. Any use of the pool calls `settle` first.
    """

    def __init__(self, progress: Progress, store: Store, guard: InterruptGuard) -> None:
        self._progress = progress
        self._store = store
        self._guard = guard
        self._burst: Burst | None = None
        self._in_bursts: dict[int, bool] = {}
        # For how many steps no one has touched the weights, and each plan was as guessed.
        self._calm_steps = 0
        self._unchecked: deque[Dispatch] = deque()
        # On the device: whether a step went wrong, after which no single step changes anything.
        self._halted: Any = np.False_
        self._fault: DivergenceError | None = None
        self._pass_id = self._steps_before_pass = 0
        self._apart: tuple[Any, ...] | None = None
        self._single_steps = 0

    def begin_pass(self, pass_id: int, batches_done: int) -> None:
        """Note where the next step stands, for errors."""
        self._pass_id, self._steps_before_pass = pass_id, self._progress.steps - batches_done

    def batches_wanted(self) -> int:
        """How many batches to have read ahead by now. 0 means that there is nothing to prepare."""
        burst = self._burst
        if burst is None:
            return 1
        if burst.used > 1:
            return int(burst.used == burst.length)
        # The device has just been given work, so now is the time to read the next burst's batches.
        return burst.length - burst.used + self._burst_length(burst.length - burst.used)

    def advance(self, upcoming: Sequence[HostBatch]) -> Report:
        """Take the step on the first of `upcoming`, and return its report without waiting for it.

        The others are the batches that later calls are likely to bring. If the update equation
        raises, the pool and the state are as they were.
        """
        progress, store, fed = self._progress, self._store, upcoming[0]
        with store.lock:
            self._check_earlier_steps()
            self._apart = None
            plan = progress.update.plan(progress.steps + 1, lambda: self._fetch(fed))
            burst = self._burst
            expected = burst is not None and burst.expects(plan)
            self._calm_steps = self._calm_steps + 1 if expected else 0
            with self._guard:
                if burst is not None and expected:
                    if burst.used == burst.length and burst.successor:
                        self._burst, burst.successor = burst.successor, None
                        burst = self._burst
                        self._unchecked.append(burst)
                    if burst.has_next(fed):
                        progress.steps += 1
                        return burst.use_next()
                self._end_burst()
                with self._unsettled():
                    report = self._start(plan, upcoming)
                    progress.steps += 1
        return report

    def run_ahead(self, upcoming: Sequence[HostBatch]) -> None:
        """Between a step and its event, with the batches that come next."""
        burst, progress = self._burst, self._progress
        if burst and burst.used == 1 and self._calm_steps >= _LONG_CALM and not progress.average:
            burst.start_successor(upcoming, progress.update.guess)

    def end_pass(self) -> None:
        """After a whole pass's batches."""
        self.finish()

    def settle(self) -> None:
        """Bring the pool and the state to exactly `progress.steps`, and know them to be finite."""
        with self._store.lock:
            # Each part can be run again, so an interrupt between them loses nothing.
            self._end_burst()
            self.verify(self._progress.steps)
            self._store.before_next_use(None)

    def finish(self) -> None:
        """Settle, and raise a divergence again that a handler has caught."""
        self.settle()
        if self._fault:
            raise self._fault

    def verify(self, step: int) -> None:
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

    def _check_earlier_steps(self) -> None:
        oldest = self._unchecked[0] if self._unchecked else None
        if oldest and self._progress.steps >= oldest.first + oldest.patience:
            self.verify(oldest.first + oldest.used - 1)
        elif self._fault:
            raise self._fault

    @contextmanager
    def _unsettled(self) -> Iterator[None]:
        """A block that uses the pool as it is, without waiting for the device."""
        self._store.before_next_use(None)
        try:
            yield
        finally:
            self._store.before_next_use(self.settle)

    def _end_burst(self) -> None:
        """Drop what was computed beyond the steps that count."""
        if self._burst is not None:
            changed, self._progress.state, self._halted = self._burst.after(self._burst.used)
            self._store.put(self._progress.step.changed, changed)
            self._burst = None

    def _start(self, plan: Compiled | Computed, upcoming: Sequence[HostBatch]) -> Report:
        progress, store = self._progress, self._store
        step, fed, number = progress.step, upcoming[0], progress.steps + 1
        changed, frozen = store.take(step.changed), store.take(step.frozen)
        if isinstance(plan, Computed):
            self._fetch(fed)
            assert self._apart is not None
            _, _, layer_state, numbers = self._apart
            old, new = (changed, progress.state), ([*plan.values, *layer_state], plan.state)
            results = step.commit(fed.arrays, old, new, numbers, self._halted)
        elif self._runs_in_bursts(fed):
            # An average needs the weights after each step.
            length = (
                1 if plan.arrays or progress.average else min(self._burst_length(), len(upcoming))
            )
            plans = [plan, *(progress.update.guess(number + n, plan) for n in range(1, length + 1))]
            start = changed, progress.state, self._halted, frozen
            self._burst = Burst(step, start, number, plans, upcoming)
            self._unchecked.append(self._burst)
            if progress.average:
                changed, _, halted = self._burst.after(1)
                progress.average.add(changed, halted, number)
            return self._burst.use_next()
        else:
            self._single_steps += 1
            if self._single_steps == _STEPS_BEFORE_HUGE_PAGES:
                move_to_huge_pages(step.tables.arrays(changed, progress.state))
            inputs = fed.arrays, np.uint32(number), np.array(plan.numbers, np.float32), plan.arrays
            results = step.single(plan.program)(
                changed, progress.state, self._halted, frozen, *inputs
            )
        changed, progress.state, self._halted, numbers, finite = results
        store.put(step.changed, changed)
        if progress.average:
            progress.average.add(changed, self._halted, number)
        reports = Reports(numbers)
        self._unchecked.append(SingleStep(number, fed, reports, finite))
        return Report(reports)

    def _fetch(self, fed: HostBatch) -> tuple[Arrays, Arrays, Any]:
        """The batch's step up to the update, computed once, for an equation on the host."""
        progress, step = self._progress, self._progress.step
        if self._apart is None:
            changed, frozen = self._store.peek(step.changed), self._store.peek(step.frozen)
            results = step.gradients(changed, frozen, fed.arrays, np.uint32(progress.steps + 1))
            self._apart = (changed[: len(step.trained)], *results)
            progress.state = step.placement.readable(progress.state)
        return self._apart[0], self._apart[1], progress.state

    def _go_back(self, dispatch: Dispatch, bad: int) -> None:
        progress, store, step = self._progress, self._store, self._progress.step
        # Halted single steps changed nothing, so the first burst still started from good values.
        burst = next((each for each in self._unchecked if isinstance(each, Burst)), None)
        if burst is not None:
            changed, progress.state, _ = burst.after(bad if burst is dispatch else 0)
            store.put(step.changed, changed)
        number = dispatch.first + bad
        progress.steps, self._burst = number - 1, None
        self._unchecked.clear()
        store.before_next_use(None)
        batch_id = progress.steps - self._steps_before_pass
        weights = store.peek(step.changed), store.peek(step.frozen)
        cause = blame(step, weights, progress.state, number, *dispatch.evidence(bad))
        self._fault = DivergenceError(
            f"Training diverged in pass {self._pass_id}, batch {batch_id} (step {number}): "
            f"{cause}. The weights and the optimizer are as they were before that batch. Check the "
            "data, lower the learning rate, or set clip_norm.",
            self._pass_id,
            batch_id,
            number,
        )

    def _runs_in_bursts(self, fed: HostBatch) -> bool:
        if fed.size not in self._in_bursts:
            progress = self._progress
            suits = progress.step.placement.is_one_device and progress.update.keeps_state_types
            self._in_bursts[fed.size] = suits and runs_in_bursts(progress.step.graph, fed)
            if self._in_bursts[fed.size]:
                keep_heap_warm()
        return self._in_bursts[fed.size]

    def _burst_length(self, steps_from_now: int = 0) -> int:
        """No longer than things have been calm, so at most half of the work is thrown away."""
        return max(1, min(self._calm_steps + steps_from_now, LONGEST_BURST))
