"""Deciding on the host which program a step runs, and with which numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oarlock.trainer.rules.base import Update, UpdateFn
from oarlock.trainer.session import Session
from oarlock.trainer.step.accumulate import AccumulatingStep
from oarlock.trainer.step.gradient import GradientStep
from oarlock.trainer.step.program import Plan, Program

Updates = Sequence[Update | None]
"""For each objective, its update if it makes one at this step."""

RunTo = Callable[[Plan], tuple[Any, Any]]
"""Runs a plan that ends at some objective, for the `Fetch` of that one's rule."""


class Planner:
    """Asks each objective's rule in turn, and joins their plans.

    Attributes:
        reports_norms: Whether later plans report the gradients' norms.
    """

    def __init__(self, session: Session) -> None:
        self.reports_norms = False
        self._session = session
        self._clock, self._ema = session.clock, session.options.ema
        self._window = session.options.accumulate
        self._periods = [part.every for part in session.parts]
        self._programs: dict[Any, Program] = {}
        self._latest: tuple[Any, Program] | None = None
        self._steady: tuple[Update | None, Plan] | None = None

    def plan(self, run_to: RunTo, *, ends_window: bool = False) -> Plan:
        """The next step's, or with `ends_window` that of applying a window which is not full."""
        clock = self._clock
        if not ends_window and clock.pending + 1 < self._window:
            return self._joined([None], None)
        number, updates = clock.updates + 1, list[Update | None]()
        fetch = partial(self._fetch, run_to, updates)
        for rule, every in zip(self._session.rules, self._periods, strict=True):
            updates.append(None if number % every else rule.plan(number // every, fetch))
        return self._joined(updates, number)

    def turn(self) -> tuple[bool, ...]:
        """For each objective, whether the next step updates it."""
        number, waits = self._clock.updates + 1, self._clock.pending + 1 < self._window
        return tuple(not (waits or number % every) for every in self._periods)

    def without_updates(self) -> Plan:
        """That of a step which only reports."""
        return self._joined([None] * len(self._periods), None)

    def predict(self, number: int) -> Plan | None:
        """The likely plan of a later update, without `accumulate`. It runs none of the user's code.

        There is none for one at which an objective with `every` updates.
        """
        updates = []
        for rule, every in zip(self._session.rules, self._periods, strict=True):
            if every > 1 and not number % every:
                return None
            updates.append(None if number % every else rule.predict(number))
        return self._joined(updates, number)

    def _fetch(self, run_to: RunTo, earlier: Updates, update: Update) -> tuple[Any, Any]:
        return run_to(self._joined([*earlier, update], None))

    def _joined(self, updates: Updates, number: int | None) -> Plan:
        """With the `number` of the update, the averages move too."""
        # A rule with a constant rate gives the same object at each step, and so does this.
        is_plain = len(updates) == 1 and self._ema is None and not self.reports_norms
        if is_plain and self._steady and self._steady[0] is updates[0]:
            return self._steady[1]
        numbers: tuple[float, ...] = ()
        arrays: tuple[Any, ...] = ()
        averages = self._ema is not None and number is not None
        key: list[Any] = [self.reports_norms, averages]
        for update in updates:
            if update is None:
                key.append((None, 0, 0))
            else:
                key.append((update.function, len(update.numbers), len(update.arrays)))
                numbers, arrays = numbers + update.numbers, arrays + update.arrays
        # Comparing with the latest is quick, since the same objects come again. Hashing is not.
        if self._latest is None or self._latest[0] != key:
            if (known := tuple(key)) not in self._programs:
                self._programs[known] = self._program(key[2:], averages)
            self._latest = key, self._programs[known]
        if self._ema is not None and number is not None:
            # The weights after update k count `ema ** (number - k)`, and those shares sum to one.
            numbers += ((1 - self._ema) / (1 - self._ema**number),)
        plan = Plan(self._latest[1], numbers, arrays)
        self._steady = (updates[0], plan) if is_plain and not arrays else None
        return plan

    def _program(self, updates: list[tuple[UpdateFn | None, int, int]], averages: bool) -> Program:
        kind = AccumulatingStep if self._window > 1 else GradientStep
        stages = tuple(
            kind(part.loss, part.tables, update[0], self.reports_norms)
            for part, update in zip(self._session.parts, updates, strict=False)
        )
        counts = tuple(update[1:] for update in updates)
        session, rules = self._session, enumerate(self._session.rules)
        skipping = frozenset(at for at, rule in rules if rule.unwrapped.skips_nonfinite)
        checks_gradients = session.options.skip_nonfinite > 0
        return Program(stages, counts, averages, skipping, checks_gradients, session.reporter)
