"""How far one model has been trained with one pool, and the taking of a single step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.parameters.store import Store
from oarlock.trainer.burst import LONGEST_BURST, Burst, runs_in_bursts
from oarlock.trainer.feeder import Fed
from oarlock.trainer.interrupts import InterruptGuard
from oarlock.trainer.reports import Report, Reports
from oarlock.trainer.step import Step
from oarlock.trainer.update import Arrays, Compiled, Computed, Update


class Progress:
    """What a later `train()` continues from. The weights themselves stay in the pool.

    Attributes:
        steps: The number of batches trained on, which also picks the layers' random numbers.
        passes: The number of passes trained on, whole or not, which picks the readers'.
    """

    def __init__(self, step: Step, update: Update, store: Store) -> None:
        self.steps = 0
        self.passes = 0
        with store.lock:
            self._state = update.initial_state(store.peek(step.trained))
        self._step = step
        self._update = update
        self._burst: Burst | None = None
        self._in_bursts: dict[int, bool] = {}
        # For how many steps no one has touched the weights, and each plan was as guessed.
        self._calm_steps = 0

    def batches_wanted(self) -> int:
        """How many batches `advance` would like to see next. It can do with one."""
        burst = self._burst
        if burst is None:
            return 1
        if burst.used > 1:
            return max(burst.length - burst.used, 1)
        # The device has just been given work, so now is the time to read the next burst's batches.
        return burst.length - burst.used + self._burst_length(burst.length - burst.used)

    def advance(self, store: Store, upcoming: Sequence[Fed], guard: InterruptGuard) -> Report:
        """Take the step on the first of `upcoming`, and return its report without waiting for it.

        The others are the batches that later calls are likely to bring. If the update equation
        raises, the pool and the state are as they were.
        """
        with store.lock:
            apart = _Apart(self, store, upcoming[0])
            plan = self._update.plan(self.steps + 1, apart.fetch)
            burst = self._burst
            expected = burst is not None and burst.expects(plan)
            self._calm_steps = self._calm_steps + 1 if expected else 0
            with guard:
                if burst is not None and expected and burst.has_next(upcoming[0]):
                    report = burst.use_next()
                else:
                    self.settle(store)
                    report = self._start(store, plan, upcoming, apart)
                self.steps += 1
                if self._burst is not None and self._burst is not burst:
                    store.before_next_use(lambda: self.settle(store))
        return report

    def settle(self, store: Store) -> None:
        """Bring the pool and the state to exactly `steps`, and drop what was computed beyond."""
        with store.lock:
            if self._burst is not None:
                # Each line can be run again, so an interrupt between them loses nothing.
                changed, self._state = self._burst.result()
                store.put(self._step.changed, changed)
                self._burst = None
                store.before_next_use(None)

    def _start(
        self, store: Store, plan: Compiled | Computed, upcoming: Sequence[Fed], apart: "_Apart"
    ) -> Report:
        step, fed, number = self._step, upcoming[0], self.steps + 1
        changed, frozen = store.take(step.changed), store.take(step.frozen)
        if isinstance(plan, Computed):
            old, _, state = apart.fetch()
            values, self._state = step.finish(fed.arrays, (old, state), plan, {})
            changed, report = [*values, *apart.layer_state], apart.report
        elif self._runs_in_bursts(fed):
            length = 1 if plan.arrays else min(self._burst_length(), len(upcoming))
            plans = [plan, *(self._update.guess(number + n, plan) for n in range(1, length + 1))]
            self._burst = Burst(step, (changed, self._state, frozen), number, plans, upcoming)
            return self._burst.use_next()
        else:
            numbers = np.array(plan.numbers, np.float32)
            changed, self._state, report = step.single(plan.program)(
                changed, self._state, frozen, fed.arrays, np.uint32(number), numbers, plan.arrays
            )
        store.put(step.changed, changed)
        return Report(Reports(report))

    def _runs_in_bursts(self, fed: Fed) -> bool:
        if fed.size not in self._in_bursts:
            suits = self._update.keeps_state_types and runs_in_bursts(self._step.graph, fed)
            self._in_bursts[fed.size] = suits
        return self._in_bursts[fed.size]

    def _burst_length(self, steps_from_now: int = 0) -> int:
        """No longer than things have been calm, so at most half of the work is thrown away."""
        return max(1, min(self._calm_steps + steps_from_now, LONGEST_BURST))


class _Apart:
    """One batch's step up to the update, computed on demand for an equation on the host."""

    def __init__(self, progress: Progress, store: Store, fed: Fed) -> None:
        self._arguments = progress, store, fed
        self._fetched: tuple[Arrays, Arrays, Any] | None = None

    def fetch(self) -> tuple[Arrays, Arrays, Any]:
        if self._fetched is None:
            progress, store, fed = self._arguments
            step, number = progress._step, np.uint32(progress.steps + 1)
            changed, frozen = store.peek(step.changed), store.peek(step.frozen)
            gradients, self.layer_state, self.report = step.gradients(
                changed, frozen, fed.arrays, number
            )
            self._fetched = changed[: len(step.trained)], gradients, progress._state
        return self._fetched
