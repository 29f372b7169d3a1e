"""Taking a run that an error has ended back to a point from which a resume is exact.

The user's code was cut short, and a resume runs it again. So a mark is set before it runs, and the
checkpoint holds the run as it was at that mark.
"""

import time
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any

import jax

from oarlock.parameters.store import DeviceStore
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.inner_handlers import with_wrapped
from oarlock.trainer.checkpoints.scores import KeepBest
from oarlock.trainer.checkpoints.stateful import EquationStates, ReadyMade, Stateful, statefuls
from oarlock.trainer.data.cursor import Cursor, Phase
from oarlock.trainer.data.generators import Watch, differing, random_state, set_random_state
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
from oarlock.trainer.session import Session
from oarlock.trainer.validation import numbered_names

_OF_A_BATCH = BeginIteration, CompleteTrainOneBatch
_OF_A_PASS = TestResult, EndPass
_LARGEST_STATE = 1 << 20
# Copying states at the events of batches may take this share of the run's time, and a start on it.
_SHARE_OF_TIME, _SECONDS_AT_FIRST = 0.01, 0.1


@dataclass
class _Moment:
    """The run as it was. The pool keeps the weights.

    Attributes:
        settings: The attributes of each built-in rule.
        states: Copies of those of handlers and equations, by the id of their owner.
    """

    generators: Any
    settings: list[dict[str, Any]]
    states: dict[int, Any]


@dataclass
class _Mark(_Moment):
    """One in an event.

    Attributes:
        done, called: The handlers before it, and those that have been called since.
    """

    event: BaseEvent
    done: list[str]
    called: list[object] = field(default_factory=list)

    @property
    def step(self) -> int | None:
        """That of the event, if it is a batch's."""
        return self.event.step if isinstance(self.event, _OF_A_BATCH) else None


class Recovery:
    """That of one `train()` call with a checkpoint folder.

    Attributes:
        error: The latest error after which the run can be saved.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        session: Session,
        handlers: Sequence[Handler],
        equations: EquationStates,
    ) -> None:
        self.error: Exception | None = None
        self._checkpointer, self._equations = checkpointer, equations
        self._store = store if isinstance(store := session.store, DeviceStore) else None
        self._group = session.options.placement.group
        self._handlers = dict(zip(numbered_names(handlers), handlers, strict=True))
        self._optimizers = [it for rule in session.rules for it in rule.unwrapped.optimizers]
        self._states = _States([*equations.owners, *statefuls(handlers).values()])
        self._watch = Watch(())
        self._before_test = self._generators = self._watch()
        self._mark: _Mark | None = None
        # With several processes, those of the latest two events, which another may yet fail in.
        self._passed: list[_Mark] = []
        self._is_held = False
        self._batch_end: _Moment | None = None

    def before_step(self) -> None:
        """Note what an update equation may draw from."""
        self._generators = self._watch()

    def undo_plan(self) -> None:
        """Take back what schedules and equations have done for a step that is not taken."""
        set_random_state(self._generators)
        self._equations.restore()

    def undo_step(self, error: Exception) -> None:
        """After an error in a step."""
        self.undo_plan()
        self.error = error

    @contextmanager
    def testing(self) -> Iterator[None]:
        """Surrounds a pass's test. A resume runs it from its start, so its draws must not count."""
        self._before_test = self._watch()
        try:
            yield
        except BaseException as error:
            set_random_state(self._before_test)
            self.error = error if isinstance(error, Exception) else None
            raise

    def turns(self, event: BaseEvent) -> Iterator[Handler]:
        """The handlers that have not had this event. The mark follows them as far as it can."""
        had = self._left_of(event).get("done", [])
        # What a handler does in one process holds for all only once the event is over.
        self._is_held, done = self._group.size > 1, list(had)
        mark = self._set_mark(event, done)
        for name, handler in self._handlers.items():
            if name not in had:
                if mark.called and self._can_move(mark):
                    mark = self._set_mark(event, done)
                self.before_call(handler)
                yield handler
                done.append(name)
        if not self._is_held:
            self._mark = None

    def everyone(self) -> Iterator[Handler]:
        """All handlers, for a test that one of them has announced."""
        for handler in self._handlers.values():
            self.before_call(handler)
            yield handler

    def hold(self) -> None:
        """A handler has asked for a stop or a test, which it must ask for again on a resume."""
        self._is_held = True

    def before_call(self, handler: Any) -> None:
        """This handler is about to get an event, from whoever calls it."""
        if mark := self._mark:
            mark.called.append(handler)
            # Several processes undo the whole event, also for a handler that the user never gave.
            is_hidden = self._group.size > 1 and isinstance(handler, KeepBest)
            if is_hidden or isinstance(mark.event, _OF_A_PASS):
                self._states.add(getattr(handler, "__self__", handler), mark.states)

    def owes_stop(self, event: BaseEvent) -> bool:
        """Whether a stop was to follow this event, when an error cut it short."""
        return "stops" in self._left_of(event)

    def note_owed_stop(self) -> None:
        """After an error in an event that all were to get only so that they stop together."""
        if self._checkpointer.unfinished:
            self._checkpointer.unfinished["stops"] = True

    def delivered(self, event: BaseEvent) -> None:
        """All handlers of this process have had this event."""
        if self._mark and self._group.size > 1:
            self._passed = [*self._passed[-1:], self._mark]
        self._mark = None
        if self._store:
            self._store.unmark()
        if self._checkpointer.unfinished and not isinstance(event, BeginTraining | BeginPass):
            self._checkpointer.unfinished = {}

    def step_back(self, error: Exception, event: BaseEvent, cursor: Cursor | None) -> None:
        """After an error in an event: have a resume send it again, from the mark on."""
        if (mark := self._mark) is None:
            return
        changed = statefuls([*self._equations.owners, *mark.called]).values()
        if not (
            event is mark.event
            and isinstance(event, _OF_A_BATCH + _OF_A_PASS)
            and cursor
            and cursor.trace
            and not self._checkpointer.is_restoring
            and self._store
            and self._store.is_marked
            # Only the root's states are saved.
            and (self._group.rank or all(id(each) in mark.states for each in changed))
        ):
            return
        unfinished = self._left_of(event) | {"event": _identity(event), "done": sorted(mark.done)}
        if isinstance(event, CompleteTrainOneBatch):
            try:
                report = event._fetch(event._report, event.step), event._report.transfer.norms
            except Exception:
                return
            unfinished["batch"] = event.num_samples, event._update, report
            if not (event._rate is None or callable(event._rate)):
                unfinished["rate"] = float(event._rate)
            cursor.begun = False
        elif isinstance(event, BeginIteration):
            cursor.begun = False
        elif isinstance(event, TestResult):
            cursor.trace.untested = (event.name, *cursor.trace.untested)
        else:
            cursor.phase = Phase.TESTED
        set_random_state(self._before_test if isinstance(event, TestResult) else mark.generators)
        self._checkpointer.unfinished, self.error = unfinished, error

    @property
    def cut_short(self) -> int | None:
        """The step of the batch's event that this process is in, if any."""
        return self._mark.step if self._mark else None

    def step_back_to(
        self, error: Exception, steps: Container[int], unconfirmed: int, cursor: Cursor | None
    ) -> None:
        """Undo those of the latest `unconfirmed` events that another process has not finished.

        That one is `cut_short` at one of the `steps`. None of those events has written weights,
        since a writer leaves an event only once all have finished it.
        """
        passed = self._passed[-unconfirmed:] if unconfirmed else []
        if not (undone := list(dropwhile(lambda mark: mark.step not in steps, passed))):
            return
        if self._mark:
            undone.append(self._mark)
        elif self._store:
            self._store.mark()
        called = [handler for mark in undone for handler in mark.called]
        self._mark, self.error = replace(undone[0], called=called), None
        self.step_back(error, self._mark.event, cursor)

    @contextmanager
    def as_marked(self) -> Iterator[dict[int, Any]]:
        """Inside, the weights and the rules' settings are those to save after `error`.

        It gives the states to save, by their owners' ids. Afterwards all is as handlers left it.
        """
        if (mark := self._mark) is None or self._store is None:
            yield {}
            return
        with self._store.as_marked(), self._settings_of(mark):
            yield mark.states

    def note_batch_end(self, *, with_states: bool) -> None:
        """For a save that quiet processes will hear of only after the next event."""
        states = self._checkpointer.copied_states() if with_states else {}
        self._batch_end = _Moment(self._watch(), self._settings(), states)

    @contextmanager
    def as_at_batch_end(self, cursor: Cursor) -> Iterator[dict[int, Any]]:
        """As `as_marked`, for that save. What the next event has written is not yet shared."""
        moment, self._batch_end = self._batch_end, None
        assert moment is not None
        with self._settings_of(moment), ExitStack() as stack:
            if self._store and self._store.is_marked:
                stack.enter_context(self._store.as_marked())
            stack.callback(set_random_state, random_state())
            stack.callback(setattr, cursor, "begun", cursor.begun)
            set_random_state(moment.generators)
            cursor.begun = False
            yield moment.states

    def close(self) -> None:
        """Let go of the weights that a failed handler had replaced."""
        if self._store:
            self._store.unmark()

    def unfinished_batch(self) -> tuple[int, int, Report, float | None] | None:
        """Of a batch whose event some handlers lack: its size, update, report and constant rate."""
        if "batch" not in (unfinished := self._checkpointer.unfinished):
            return None
        size, update, report = unfinished["batch"]
        return size, update, Report(Transfer(*report)), unfinished.get("rate")

    def _left_of(self, event: BaseEvent) -> dict[str, Any]:
        unfinished = self._checkpointer.unfinished
        return unfinished if unfinished and unfinished["event"] == _identity(event) else {}

    def _set_mark(self, event: BaseEvent, done: Sequence[str]) -> _Mark:
        # A save that is owed must also follow an error in this event.
        states = (self._batch_end and self._batch_end.states) or self._states.copied(event)
        self._mark = _Mark(self._watch(), self._settings(), states, event, list(done))
        if self._store:
            self._store.mark()
        return self._mark

    def _settings(self) -> list[dict[str, Any]]:
        return [dict(vars(each)) for each in self._optimizers]

    @contextmanager
    def _settings_of(self, moment: _Moment) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer, settings in zip(self._optimizers, moment.settings, strict=True):
                stack.callback(_replace_vars, optimizer, dict(vars(optimizer)))
                _replace_vars(optimizer, settings)
            yield

    def _can_move(self, mark: _Mark) -> bool:
        """A resume runs a test again, and so needs the weights and the generators that it had."""
        if isinstance(mark.event, TestResult) and self._store:
            self._is_held |= self._store.has_changed or bool(
                differing(mark.generators, self._watch())
            )
        return not self._is_held


class _States:
    """Copies the states of handlers and equations, where that is cheap."""

    def __init__(self, owners: Sequence[Stateful]) -> None:
        # To give their state, ready-made handlers wait for the device and flush their files.
        self._users = [it for it in owners if not isinstance(with_wrapped(it)[-1], ReadyMade)]
        self._too_large: set[int] = set()
        self._affordable_at = time.monotonic() - _SECONDS_AT_FIRST / _SHARE_OF_TIME

    def copied(self, event: BaseEvent) -> dict[int, Any]:
        """Those of the users' own objects, by their ids."""
        copies: dict[int, Any] = {}
        if not self._users or not isinstance(event, _OF_A_BATCH + _OF_A_PASS):
            return copies
        if (start := time.monotonic()) >= self._affordable_at or isinstance(event, _OF_A_PASS):
            for owner in self._users:
                self.add(owner, copies)
            self._affordable_at += (time.monotonic() - start) / _SHARE_OF_TIME
        return copies

    def add(self, owner: Any, copies: dict[int, Any]) -> None:
        """Copy one more, if it has a state."""
        is_known = id(owner) in copies or id(owner) in self._too_large
        if is_known or not hasattr(owner, "state_dict"):
            return
        # A state that cannot be had is the next save's to report.
        with suppress(Exception):
            state = owner.state_dict()
            if sum(getattr(it, "nbytes", 8) for it in jax.tree.leaves(state)) > _LARGEST_STATE:
                self._too_large.add(id(owner))
            else:
                copies[id(owner)] = deepcopy(state)


def _replace_vars(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)


def _identity(event: BaseEvent) -> tuple[Any, ...]:
    return type(event).__name__, getattr(event, "step", None), getattr(event, "name", None)
