"""Saving a run that an error has ended, where a resume from there would be exact.

The user's code was cut short, and a resume runs it again. So what it had changed by then is put
back, and if that cannot be done the run is left to its checkpoint before.
"""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from oarlock.base.errors import DivergenceError
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.codec import decode, encode
from oarlock.trainer.checkpoints.stateful import statefuls
from oarlock.trainer.data.cursor import Cursor, Phase
from oarlock.trainer.data.generators import drawn_since, random_state, set_random_state
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndPass,
    Handler,
    TestResult,
)
from oarlock.trainer.metrics import Report, Transfer
from oarlock.trainer.optimizer.base import Optimizer
from oarlock.trainer.session import Session

# Noting the generators takes a hundredth of this. Steps that are quicker are cheap to take again.
_SECONDS_BETWEEN_NOTES = 0.005


class Recovery:
    """That of one `train()` call with a checkpoint folder.

    Attributes:
        error: The latest error after which the run can be saved.
    """

    def __init__(
        self, checkpointer: Checkpointer, session: Session, handlers: Sequence[Handler]
    ) -> None:
        makers = session.options.rule_makers
        self.error: Exception | None = None
        self._checkpointer, self._store = checkpointer, session.store
        self._handlers = dict(zip(_names(handlers), handlers, strict=True))
        self._equations = statefuls([each.owner for each in makers])
        self._runs_users_code = any(callable(it.equation) and not it.is_built_in for it in makers)
        self._states: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._generators, self._noted_at = random_state(), dict[type, float]()
        self._is_noted = False
        self._changes: object = None
        self._calls_stateful: object = None

    def before_step(self) -> None:
        """Note what an update equation may change."""
        self._is_noted = False
        if self._runs_users_code:
            self._note_generators(Report)
            for name, each in self._equations.items():
                arrays: dict[str, Any] = {}
                self._states[name] = encode(each.state_dict(), arrays, name), arrays

    def undo(self, error: Exception) -> None:
        """After an error in a step."""
        if self._is_noted:
            set_random_state(self._generators)
        elif self._runs_users_code and drawn_since(self._generators):
            return
        for name, state in self._states.items():
            self._equations[name].load_state_dict(decode(*state))
        self.error = error

    def begin_event(self, event: BaseEvent) -> Collection[Handler]:
        """Note what a handler may change, and give the handlers that have not had this event."""
        self._note_generators(type(event))
        self._changes, self._calls_stateful = (self._store.edits(), Optimizer._edits), None
        if not (done := self._done(event)):
            return self._handlers.values()
        return [each for name, each in self._handlers.items() if name not in done]

    def note_stateful(self, caller: object) -> None:
        """This handler has passed the event on to one with a state."""
        self._calls_stateful = caller

    def step_back(self, error: Exception, event: BaseEvent, failed: Any, cursor: Cursor) -> None:
        """Have a resume send the event again, to the handler that `failed` and those after it."""
        edits = self._store.edits()
        if (
            isinstance(error, DivergenceError)
            or self._checkpointer.is_restoring
            or cursor.trace is None
            or failed is self._calls_stateful
            or self._equations
            or statefuls([failed])
            or edits is None
            or self._changes != (edits, Optimizer._edits)
            or drawn_since(self._generators)
        ):
            return
        at = [each is failed for each in self._handlers.values()].index(True)
        done = sorted({*self._done(event), *list(self._handlers)[:at]})
        unfinished: dict[str, Any] = {"event": _identity(event), "done": done}
        if isinstance(event, CompleteTrainOneBatch):
            report = event._fetch(event._report, event.step), event._report.transfer.norms
            unfinished["batch"] = event.num_samples, event._update, report
        elif isinstance(event, BeginIteration):
            cursor.begun = False
        elif isinstance(event, TestResult):
            cursor.trace.untested = (event.name, *cursor.trace.untested)
        elif isinstance(event, EndPass):
            cursor.phase = Phase.TESTED
        else:
            return
        self._checkpointer.unfinished, self.error = unfinished, error

    def unfinished_batch(self) -> tuple[int, int, Report] | None:
        """The size, update number and report of a batch whose event some handlers lack."""
        if "batch" not in self._checkpointer.unfinished:
            return None
        size, update, report = self._checkpointer.unfinished["batch"]
        return size, update, Report(Transfer(*report))

    def delivered(self, event: BaseEvent) -> None:
        """All have had this event."""
        if self._checkpointer.unfinished and not isinstance(event, BeginTraining | BeginPass):
            self._checkpointer.unfinished = {}

    def _done(self, event: BaseEvent) -> list[str]:
        unfinished = self._checkpointer.unfinished
        return unfinished["done"] if unfinished and unfinished["event"] == _identity(event) else []

    def _note_generators(self, site: type) -> None:
        now = time.monotonic()
        self._is_noted = now - self._noted_at.get(site, 0) > _SECONDS_BETWEEN_NOTES
        if self._is_noted:
            self._generators, self._noted_at[site] = random_state(), now


def _identity(event: BaseEvent) -> tuple[Any, ...]:
    return type(event).__name__, getattr(event, "step", None), getattr(event, "name", None)


def _names(handlers: Sequence[Handler]) -> list[str]:
    """By name, and not by position, since the cure may be to take a handler out."""
    counts, names = Counter[str](), []
    for each in handlers:
        name = str(getattr(each, "__name__", type(each).__name__))
        counts[name] += 1
        names.append(f"{name} #{counts[name]}")
    return names
