"""Taking steps that gather gradients, with an update at the end of each window."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from oarlock.parameters.store import Store
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.metrics import Report, Reports
from oarlock.trainer.progress import Progress
from oarlock.trainer.rules.base import Arrays, Computed
from oarlock.trainer.runtime.divergence import Dispatch, SingleStep
from oarlock.trainer.runtime.executor import Stepper
from oarlock.trainer.runtime.signals import InterruptGuard
from oarlock.trainer.step.accumulate import Accumulator, Gathered


class WindowStepper(Stepper):
    """The steps of one `train()` call with `accumulate`."""

    def __init__(self, progress: Progress, store: Store, guard: InterruptGuard) -> None:
        super().__init__(progress, store, guard)
        assert progress.window is not None
        self._window = progress.window
        # The latest steps that made an update, which are all that may still prove bad.
        self._updated_at: deque[int] = deque(maxlen=2 * SingleStep.patience)

    def advance(self, upcoming: Sequence[HostBatch]) -> Report:
        progress, store, window, fed = self._progress, self._store, self._window, upcoming[0]
        number = progress.steps + 1
        with store.lock:
            self._check_earlier_steps()
            with self._unsettled():
                step = progress.step
                changed, frozen = store.peek(step.changed), store.peek(step.frozen)
            inputs = fed.arrays, np.uint32(number), window.sums, np.bool_(not window.batches)
            gathered = step.part(Accumulator).gather(changed, frozen, *inputs, self._halted)
            if window.batches + 1 == window.size:
                return self._update(number, fed, changed, gathered)
            with self._guard, self._unsettled():
                # Taking them ends any loans, as a step does.
                store.take(step.changed)
                store.put(step.graph.state, gathered.layer_state)
                window.sums, window.batches = gathered.sums, window.batches + 1
                self._halted = gathered.halted
                return self._sent(number, fed, gathered.report, gathered.finite)

    def end_pass(self) -> None:
        """Make the update of a window that is not full."""
        self.finish()
        if self._window.batches:
            step = self._progress.step
            with self._store.lock:
                changed = self._store.peek(step.changed)
                gathered = step.part(Accumulator).nothing_more(
                    self._window.sums, changed[len(step.trained) :], self._halted
                )
                self._update(self._progress.steps, None, changed, gathered)
            self.finish()

    def _update(
        self, number: int, fed: HostBatch | None, changed: Arrays, gathered: Gathered
    ) -> Report:
        progress, store, window = self._progress, self._store, self._window
        step, halves = progress.step, progress.step.part(Accumulator)
        apart: Callable[[], Any] = cache(lambda: halves.gradients(changed, gathered))

        def fetch() -> tuple[Arrays, Arrays, Any]:
            self.verify(progress.steps)
            progress.state = step.placement.readable(progress.state)
            return changed[: len(step.trained)], apart()[0], progress.state

        plan = progress.update.plan(window.updates + 1, fetch)
        with self._guard, self._unsettled():
            old = store.take(step.changed), progress.state
            if isinstance(plan, Computed):
                results = halves.commit(old, (plan.values, plan.state), apart()[1], gathered)
            else:
                inputs = np.array(plan.numbers, np.float32), plan.arrays
                results = halves.apply(plan.program)(*old, gathered, *inputs)
            new, progress.state, self._halted, report, finite = results
            store.put(step.changed, new)
            window.batches, window.updates = 0, window.updates + 1
            self._updated_at.append(number)
            if progress.average:
                progress.average.add(new, self._halted, window.updates)
            return self._sent(number, fed, report, finite)

    def _sent(self, number: int, fed: HostBatch | None, report: Any, finite: Any) -> Report:
        reports = Reports(report)
        self._unchecked.append(SingleStep(number, fed, reports, finite))
        self._progress.steps = number
        return Report(reports)

    def _go_back(self, dispatch: Dispatch, bad: int) -> None:
        """The window's sums may be spoilt, so it starts afresh."""
        self._window.batches = 0
        self._window.updates -= sum(number >= dispatch.first for number in self._updated_at)
        self._updated_at.clear()
        super()._go_back(dispatch, bad)
