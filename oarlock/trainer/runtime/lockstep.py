"""Keeping processes in step, without an exchange between two steps that nothing disturbs.

Processes agree after each event on stops and writes, and before each step on its numbers. Once that
has been dull for a while, they go *quiet* from one step to the next: each notes the exchanges that
it leaves out, and all meet in the next step's own collective, where they vote on that step.

A process that has something to say votes against that step. The step then changes nothing, and all
make up for the exchanges that they left out. So a disturbance costs one step's time.

Two events lie between two steps, and a process with nothing to say goes from the one to the other.
Then all do, since its handlers may need them, and what they had to say waits. So a stop comes one
event late, and all have had the same events. If none has gone on, they join the step at once.

While a process uses the pool, the others may be in any collective of the user's. So it reads on the
side channel, and says what it has written only once its handlers are done.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import ClassVar, NamedTuple

import jax

from oarlock.base.errors import OutOfMemoryError
from oarlock.distributed.arrays import checksum
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.processes import WORLD
from oarlock.parameters.store import DeviceStore, FreedError
from oarlock.trainer.data.feeder import HostBatch
from oarlock.trainer.data.generators import Watch, differing
from oarlock.trainer.events import BaseEvent, CompleteTrainOneBatch
from oarlock.trainer.metrics import HALTED, Report
from oarlock.trainer.runtime.agreement import Writes, share_writes
from oarlock.trainer.runtime.executor import Executor, Held
from oarlock.trainer.runtime.late_writes import LateWrites
from oarlock.trainer.runtime.placement import MeshPlacement
from oarlock.trainer.runtime.signals import SignalGuard
from oarlock.trainer.session import Session
from oarlock.trainer.step.program import Plan

SaveForLater = Callable[[bool], Callable[[], None]]
"""Gives what would save the run as it is now. It is told whether this process asks for that."""


class Stopped(BaseException):
    """Another process has asked to stop, at an event that this one had already left behind."""


class _Next(NamedTuple):
    """The step in which all will meet, and the pool's count of edits when that was settled."""

    plan: Plan
    batch: HostBatch
    edits: int | None
    held: Held


class Lockstep:
    """That of one `train()` call in one of several processes.

    Attributes:
        calm_steps_needed: The undisturbed steps before going quiet. So at most one step in that
            many is run for nothing.
        unconfirmed: How many events this process has left that others may not have finished.
        owes_stop: This one has asked to stop at the latest batch's end, but has had to go on.
        strays: From the first step on, the checksums of weights that no event has seen being
            written.
    """

    calm_steps_needed: ClassVar[int] = 16

    def __init__(
        self,
        session: Session,
        placement: MeshPlacement,
        executor: Executor,
        guard: SignalGuard,
        saves: bool,
    ) -> None:
        self.unconfirmed, self.owes_stop = 0, False
        self._session, self._store, self._executor = session, session.store, executor
        self._group, self._vote, self._guard = placement.group, placement.vote, guard
        self._peers = WORLD.peers
        self._late = LateWrites(self._group, self._peers, self._store)
        self._thread, self._generators = threading.current_thread(), Watch(()) if saves else None
        self._next: _Next | None = None
        self._held: Held | None = None
        self._left_out: list[Callable[[], object]] = []
        # The latest plan for each turn of the objectives and each shape of batch.
        self._plans: dict[Hashable, Plan] = {}
        self._calm_steps, self._is_repeatable = 0, False
        self._is_delivering = self._is_planning = self._has_exchanged = self._owes_save = False
        self._writes: Writes | None = None
        self.strays: dict[str, int] | None = None
        executor.lockstep = self

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Surrounds the calls of schedules, which must not use the pool before a stop or a save."""
        self._is_planning = True
        try:
            if self._next and self._store.edits() is None:
                self._on_use()
            yield
        finally:
            self._is_planning = False

    def step(self, plan: Plan, batch: HostBatch, take: Callable[[], Report]) -> Report:
        """The report of this step, which `take` takes as the executor would alone."""
        self._note_strays()
        expected, report = self._next, None
        key = None if expected and plan.program is expected.plan.program else self._key(batch)
        if expected and self._is_as_expected(expected, plan, batch):
            self._end_quiet()
            try:
                with self._voting(True):
                    report = self._executor.take_if(plan, self._is_carried)
            except (OutOfMemoryError, FreedError):
                # The step was refused before it began here, and the others are waiting in it.
                self._begin_quiet(expected)
                raise
            if report is None:
                self._make_up()
        if report is None:
            self.speak_up()
            self._refuse_lone_strays()
            report = take()
        self._left_out, self._calm_steps = [], self._calm_steps + 1
        self._held = self._executor.held()
        self.unconfirmed = 0
        rules = [each.unwrapped for each in self._session.rules]
        self._is_repeatable = self._vote.is_harmless and not plan.arrays
        self._is_repeatable &= all(it.plans_purely and it.keeps_state_types for it in rules)
        if self._is_repeatable and key:
            self._plans[key] = plan
        return report

    def go_quiet(self, report: Report, batch: HostBatch) -> None:
        """After a step, if no exchange is due before the one on `batch`. All decide alike."""
        held, self._held = self._held, None
        self._note_strays()
        if (
            held
            and self._calm_steps >= self.calm_steps_needed
            and self._is_repeatable
            and not self._group.agreed_signal(None)
            and (plan := self._plans.get(self._key(batch)))
            and not report.fetch()[0][HALTED]
        ):
            self._late.begin()
            self._begin_quiet(_Next(plan, batch, self._store.edits(), held))

    def speak_up(self, is_failing: bool = False) -> None:
        """End any quiet, so that an exchange can follow. It may raise what others have asked."""
        if (expected := self._next) is None:
            return
        store, executor = self._store, self._executor
        marked = store if isinstance(store, DeviceStore) and store.is_marked else None
        is_aside = is_failing or self._may_be_written(expected)
        with nullcontext() if is_failing else store.lock, self._voting(False):
            self._end_quiet()
            if is_aside:
                executor.run_aside(
                    expected.plan, expected.batch, expected.held, may_hang=is_failing
                )
            else:
                executor.run_for_nothing(expected.plan, expected.batch)
        if is_failing:
            return
        # Once this event has used the pool, the exchanges to make up bring no writes.
        keeps_writes = is_aside and self._writes is not None
        self._writes = self._writes if keeps_writes else None
        try:
            self._make_up()
        finally:
            # An error in this event is saved from the mark, which must have all that came before.
            if marked and not keeps_writes:
                marked.mark()

    def agree_on_event(self, event: BaseEvent, deliver: Callable[[], bool]) -> bool:
        """Deliver an event, so that what a handler writes in one process holds for all.

        `deliver` says whether a handler here has asked to stop, and the result whether any has.
        """
        watch = self._generators if self._next is None else None
        if self._next is None:
            # This also finds a divergence, which all must look into at the same time.
            self._executor.settle()
        before = watch() if watch else {}
        with self._agreed_writes(), self._delivering():
            stops = deliver() or self.owes_stop
        writes = self._writes
        written = writes.found() if writes else {}
        if self._next and self._goes_on(event, stops, bool(written)):
            self._late.leave_event(written)
            self._left_out.append(partial(self._agree_late, type(event), bool(written)))
            self._writes, self.owes_stop = None, stops
            self.unconfirmed += 1
            self._store.before_next_use(self._on_use)
            return False
        self.speak_up()
        self._writes = None
        # An event that only some processes have had must not move the generators of a resume.
        has_drawn = bool(watch and differing(before, watch()))
        is_busy = writes is not None or self._has_exchanged or has_drawn
        return self._agree(type(event), stops, written, is_busy)

    def roots_choice(self, tag: str, mine: bool, for_later: SaveForLater) -> bool:
        """Whether the root wants a save now. Quiet processes hear of that at the step."""
        if not self._next:
            return bool(self._group.all_gather(tag, mine)[0])
        self._owes_save = mine and self._group.rank == 0
        save = for_later(self._owes_save)

        def choose_late() -> None:
            self._owes_save = False
            if self._group.all_gather(tag, mine)[0]:
                save()

        self._left_out.append(choose_late)
        return False

    def begin_batch(self) -> None:
        """Raise Interrupted if all know of a signal, and all are here."""
        if not self._next:
            self._guard.check()
        elif not self.unconfirmed:
            # With no handlers, this stands for the event at which the root stays for a save.
            if self._owes_save:
                self.speak_up()
            else:
                self._peers.progress.note_left_out()

    def share_late_writes(self) -> None:
        """After an error, which leaves the exchanges undone. Every process must call this."""
        self._late.share()

    def _begin_quiet(self, expected: _Next) -> None:
        self._next, self._peers.progress.is_quiet = expected, True
        self._group.before_next_exchange(self.speak_up)
        self._store.before_next_use(self._on_use)

    def _end_quiet(self) -> None:
        self._peers.progress.note_arrival()
        self._next = None
        self._group.before_next_exchange(None)
        self._store.before_next_use(self._executor.settle if self._executor.held() else None)

    def _may_be_written(self, expected: _Next) -> bool:
        if not isinstance(self._store, DeviceStore):
            return False
        if self._is_written(expected):
            return True
        # Another trainer's steps are no edits, and neither is freeing.
        try:
            return bool(self._writes and self._writes.found())
        except FreedError:
            return True

    def _key(self, batch: HostBatch) -> Hashable:
        leaves, structure = jax.tree.flatten(list(batch.arrays))
        return self._executor.planner.turn(), structure, *[leaf.shape for leaf in leaves]

    def _is_as_expected(self, expected: _Next, plan: Plan, batch: HostBatch) -> bool:
        return (
            plan.program is expected.plan.program
            and batch is expected.batch
            and not (plan.arrays or self._guard.requested)
            and all(rule.unwrapped.plans_purely for rule in self._session.rules)
            and not self._is_written(expected)
        )

    def _is_written(self, expected: _Next) -> bool:
        edits = self._store.edits()
        return bool(self.strays) or self._late.has_own or edits is None or edits != expected.edits

    def _goes_on(self, event: BaseEvent, stops: bool, has_written: bool) -> bool:
        """From a quiet event. For a stop or a save, all must be able to undo the last one."""
        if (stops or self._owes_save) and not isinstance(event, CompleteTrainOneBatch):
            return False
        return not (stops or has_written or self._guard.requested) or self._peers.all_go_on()

    def _is_carried(self, report: Report) -> bool:
        return not (report.fetch()[0][HALTED] and self._vote.is_lost)

    @contextmanager
    def _voting(self, mine: bool) -> Iterator[None]:
        self._vote.mine = mine
        try:
            yield
        finally:
            self._vote.mine = None

    def _make_up(self) -> None:
        left_out, self._left_out, self._calm_steps = self._left_out, [], 0
        self._executor.settle()
        self._store.before_next_use(None)
        for exchange in left_out:
            exchange()
        if self._is_delivering:
            self._watch_writes()

    def _agree_late(self, kind: type[BaseEvent], has_written: bool) -> None:
        stops = self._agree(kind, False, {}, is_busy=False, owes_writes=has_written)
        self.unconfirmed -= 1
        if stops:
            raise Stopped

    def _agree(
        self,
        kind: type[BaseEvent],
        stops: bool,
        written: dict[str, int],
        is_busy: bool,
        owes_writes: bool = False,
    ) -> bool:
        own = stops, written, is_busy, owes_writes
        heard = self._group.all_gather(f"the event {kind.__name__}", own)
        all_stops, writes, busy, owing = zip(*heard, strict=True)
        if any(busy):
            self._calm_steps = 0
        with self._agreed_writes():
            if any(owing):
                self._late.share()
            share_writes(self._group, self._store, writes)
        return any(all_stops)

    @contextmanager
    def _agreed_writes(self) -> Iterator[None]:
        """What is written inside reaches all processes."""
        self._note_strays()
        yield
        self._take_written()

    def _take_written(self) -> set[str]:
        return self._store.take_written() if isinstance(self._store, DeviceStore) else set()

    def _note_strays(self) -> None:
        """In a quiet event, those are what other threads write before a handler uses the pool."""
        if self._is_delivering and self._writes is not None:
            return
        names = self._take_written()
        if names and self.strays is not None:
            self.strays |= {name: checksum(self._store.peek(name)) for name in names}

    def _refuse_lone_strays(self) -> None:
        """A step cannot compare weights that lie in shards, or that a step for nothing has had."""
        if self.strays is None:
            self._session.options.placement.share(self._session.graph, self._store)
        strays, tag = self.strays, "a write of weights outside a handler"
        if strays and not (
            self._group.all_come_to(tag)
            and all(each == strays for each in self._group.all_gather(tag, strays))
        ):
            raise ProcessError(
                f"Process {self._group.rank} has written parameter {min(strays)!r} outside a "
                "handler or on another thread, and the processes would drift apart. Write it in a "
                "handler itself, or write the same values in every process."
            )
        self.strays = {}

    @contextmanager
    def _delivering(self) -> Iterator[None]:
        self._is_delivering, self._has_exchanged, self._writes = True, False, None
        try:
            if self._next is None:
                self._group.before_next_exchange(self._on_exchange)
            self._store.before_next_use(self._on_use)
            # An array that is still lent can be written with no use of the pool.
            if self._store.edits() is None:
                self._on_use()
            yield
            self._note_strays()
        finally:
            self._is_delivering = False
            if self._next is None:
                self._group.before_next_exchange(None)
            self._store.before_next_use(self._on_use if self._next else None)

    def _on_exchange(self, is_failing: bool) -> None:
        """A handler that makes one at every batch would have every quiet step voted down."""
        self._has_exchanged = True

    def _on_use(self) -> None:
        """Of the pool. What earlier events have written must be in it by then."""
        self._store.before_next_use(None)
        if self._next:
            self._executor.settle()
            # This stays for the next use, if this one is another thread's or fails.
            self._store.before_next_use(self._on_use)
            if threading.current_thread() is not self._thread:
                return
            self._store.before_next_use(None)
            try:
                with self._store.lock, self._agreed_writes():
                    self._late.fetch()
            except BaseException:
                self._store.before_next_use(self._on_use)
                raise
            if (self._is_planning or self._is_delivering) and not self._peers.have_followed():
                self.speak_up()
        if self._is_delivering:
            self._watch_writes()

    def _watch_writes(self) -> None:
        self._note_strays()
        if self._writes is None:
            self._writes = Writes(self._store, list(self._session.graph.parameters))
