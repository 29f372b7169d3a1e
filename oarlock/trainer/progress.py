"""How far one model has been trained with one pool, and the taking of a single step."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from oarlock.parameters.store import Store
from oarlock.trainer.interrupts import InterruptGuard
from oarlock.trainer.step import Step
from oarlock.trainer.update import Arrays, Compiled, Update


class Progress:
    """What a later `train()` continues from. The weights themselves stay in the pool.

    Attributes:
        steps: The number of batches trained on, which also picks the layers' random numbers.
        passes: The number of passes trained on, whole or not, which picks the readers' random numbers.
        state: The update's arrays.
    """

    def __init__(self, step: Step, update: Update, store: Store) -> None:
        self.steps = 0
        self.passes = 0
        with store.lock:
            self.state = update.initial_state(store.peek(step.trained))
        self._step = step
        self._update = update

    def advance(self, store: Store, arrays: Sequence[Any], guard: InterruptGuard) -> jax.Array:
        """Start the step on one batch, and return its report without waiting for it.

        If the update equation raises, the pool and the state are as they were.
        """
        step, number = self._step, np.uint32(self.steps + 1)
        apart: list[Any] = []

        def fetch() -> tuple[Arrays, Arrays]:
            if not apart:
                changed = store.peek(step.changed)
                results = step.gradients(changed, store.peek(step.frozen), arrays, number)
                apart.extend([changed[: len(step.trained)], *results])
            return apart[0], apart[1]

        with store.lock:
            plan = self._update.plan(self.steps + 1, self.state, fetch)
            with guard:
                changed, frozen = store.take(step.changed), store.take(step.frozen)
                if isinstance(plan, Compiled):
                    changed, self.state, report = step.whole(plan.program)(
                        changed, self.state, frozen, arrays, number, plan.inputs
                    )
                else:
                    old, _ = fetch()
                    layer_state, report = apart[2:]
                    changed = [*step.apply_multipliers(old, plan.values), *layer_state]
                    self.state = plan.state
                store.put(step.changed, changed)
                self.steps += 1
        return report
