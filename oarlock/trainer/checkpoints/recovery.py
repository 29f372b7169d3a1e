"""Taking a run that an error has ended back to a point from which a resume is exact.

The user's code was cut short, and a resume runs it again. So a mark is set before it runs, and the
checkpoint holds the run as it was at that mark.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from typing import Any

import jax

from oarlock.parameters.store import DeviceStore
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.inner_handlers import with_wrapped
from oarlock.trainer.checkpoints.stateful import EquationStates, ReadyMade, Stateful, statefuls
from oarlock.trainer.data.cursor import Cursor, Phase
from oarlock.trainer.data.generators import Watch, differing, set_random_state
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
        self._is_alone = session.options.placement.group.size == 1
        self._handlers = dict(zip(numbered_names(handlers), handlers, strict=True))
        self._optimizers = [it for rule in session.rules for it in rule.unwrapped.optimizers]
        self._states = _States([*equations.owners, *statefuls(handlers).values()])
        self._watch = Watch(())
        self._before_test = self._generators = self._watch()
        self._settings: list[dict[str, Any]] = []
        # The event that the mark is in, the handlers before the mark, and those called since.
        self._event: BaseEvent | None = None
        self._done: list[str] = []
        self._called: list[object] = []
        self._is_held = False

    def before_step(self) -> None:
        """Note what an update equation may draw from."""
        self._generators = self._watch()

    def undo_step(self, error: Exception) -> None:
        """After an error in a step."""
        set_random_state(self._generators)
        self._equations.restore()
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
        unfinished = self._checkpointer.unfinished
        had = unfinished["done"] if unfinished and unfinished["event"] == _identity(event) else []
        # What a handler does in one process holds for all only once the event is over.
        self._event, self._is_held, done = event, not self._is_alone, list(had)
        self._mark(event, done)
        for name, handler in self._handlers.items():
            if name not in had:
                if self._called and self._can_move(event):
                    self._mark(event, done)
                self.before_call(handler)
                yield handler
                done.append(name)
        if not self._is_held:
            self._event = None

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
        if self._event is not None:
            self._called.append(handler)
            if isinstance(self._event, _OF_A_PASS):
                self._states.add(getattr(handler, "__self__", handler))

    def delivered(self, event: BaseEvent) -> None:
        """All have had this event."""
        self._event = None
        if self._store:
            self._store.unmark()
        if self._checkpointer.unfinished and not isinstance(event, BeginTraining | BeginPass):
            self._checkpointer.unfinished = {}

    def step_back(self, error: Exception, event: BaseEvent, cursor: Cursor | None) -> None:
        """After an error in an event: have a resume send it again, from the mark on."""
        changed = statefuls([*self._equations.owners, *self._called]).values()
        if not (
            event is self._event
            and isinstance(event, _OF_A_BATCH + _OF_A_PASS)
            and cursor
            and cursor.trace
            and not self._checkpointer.is_restoring
            and self._store
            and self._store.is_marked
            and all(id(each) in self._states.copies for each in changed)
        ):
            return
        unfinished: dict[str, Any] = {"event": _identity(event), "done": sorted(self._done)}
        if isinstance(event, CompleteTrainOneBatch):
            try:
                report = event._fetch(event._report, event.step), event._report.transfer.norms
            except Exception:
                return
            unfinished["batch"] = event.num_samples, event._update, report
        elif isinstance(event, BeginIteration):
            cursor.begun = False
        elif isinstance(event, TestResult):
            cursor.trace.untested = (event.name, *cursor.trace.untested)
        else:
            cursor.phase = Phase.TESTED
        set_random_state(self._before_test if isinstance(event, TestResult) else self._generators)
        self._checkpointer.unfinished, self.error = unfinished, error

    @contextmanager
    def as_marked(self) -> Iterator[dict[int, Any]]:
        """Inside, the weights and the rules' settings are those to save after `error`.

        It gives the states to save, by their owners' ids. Afterwards all is as handlers left it.
        """
        if self._event is None or self._store is None:
            yield {}
            return
        with self._store.as_marked(), ExitStack() as stack:
            for optimizer, settings in zip(self._optimizers, self._settings, strict=True):
                stack.callback(_replace_vars, optimizer, dict(vars(optimizer)))
                _replace_vars(optimizer, settings)
            yield self._states.copies

    def standing(self) -> tuple[int, bool]:
        """How many of the two events between steps are over, and whether the next has written."""
        if self._event is None or self._store is None:
            return 2, False
        return int(isinstance(self._event, BeginIteration)), self._store.has_changed

    def close(self) -> None:
        """Let go of the weights that a failed handler had replaced."""
        if self._store:
            self._store.unmark()

    def unfinished_batch(self) -> tuple[int, int, Report] | None:
        """The size, update number and report of a batch whose event some handlers lack."""
        if "batch" not in self._checkpointer.unfinished:
            return None
        size, update, report = self._checkpointer.unfinished["batch"]
        return size, update, Report(Transfer(*report))

    def _mark(self, event: BaseEvent, done: Sequence[str]) -> None:
        self._done, self._called, self._generators = list(done), [], self._watch()
        self._settings = [dict(vars(each)) for each in self._optimizers]
        self._states.copy_at(event)
        if self._store:
            self._store.mark()

    def _can_move(self, event: BaseEvent) -> bool:
        """A resume runs a test again, and so needs the weights and the generators that it had."""
        if isinstance(event, TestResult) and self._store:
            self._is_held |= self._store.has_changed or bool(
                differing(self._generators, self._watch())
            )
        return not self._is_held


class _States:
    """Copies of the states of handlers and equations, where they are cheap to take.

    Attributes:
        copies: By the id of their owner.
    """

    def __init__(self, owners: Sequence[Stateful]) -> None:
        self.copies: dict[int, Any] = {}
        # To give their state, ready-made handlers wait for the device and flush their files.
        self._users = [it for it in owners if not isinstance(with_wrapped(it)[-1], ReadyMade)]
        self._too_large: set[int] = set()
        self._affordable_at = time.monotonic() - _SECONDS_AT_FIRST / _SHARE_OF_TIME

    def copy_at(self, event: BaseEvent) -> None:
        """Drop the earlier copies, and take those of the users' own objects."""
        self.copies = {}
        if not self._users or not isinstance(event, _OF_A_BATCH + _OF_A_PASS):
            return
        if (start := time.monotonic()) >= self._affordable_at or isinstance(event, _OF_A_PASS):
            for owner in self._users:
                self.add(owner)
            self._affordable_at += (time.monotonic() - start) / _SHARE_OF_TIME

    def add(self, owner: Any) -> None:
        """Copy one more, if it has a state."""
        is_known = id(owner) in self.copies or id(owner) in self._too_large
        if is_known or not hasattr(owner, "state_dict"):
            return
        # A state that cannot be had is the next save's to report.
        with suppress(Exception):
            state = owner.state_dict()
            if sum(getattr(it, "nbytes", 8) for it in jax.tree.leaves(state)) > _LARGEST_STATE:
                self._too_large.add(id(owner))
            else:
                self.copies[id(owner)] = deepcopy(state)


def _replace_vars(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)


def _identity(event: BaseEvent) -> tuple[Any, ...]:
    return type(event).__name__, getattr(event, "step", None), getattr(event, "name", None)
