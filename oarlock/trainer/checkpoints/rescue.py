"""What reaches a run's folder after an error: a checkpoint, or else the last whole weights."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from oarlock.distributed.errors import ProcessError, summary
from oarlock.parameters.checkpoints import read_newest
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.checkpoints.contents import not_finite
from oarlock.trainer.checkpoints.folder import Folder
from oarlock.trainer.checkpoints.recovery import Recovery
from oarlock.trainer.data.cursor import Cursor
from oarlock.trainer.runtime.lockstep import Lockstep
from oarlock.trainer.session import Session

_TAG = "the save after an error"


@dataclass
class Rescue:
    """That of one error. Every process that is left takes part, and the error gets a note.

    Attributes:
        first_step: The steps that had been taken before this call trained.
        is_lost: The device has destroyed the weights.
    """

    error: Exception
    session: Session
    checkpointer: Checkpointer
    recovery: Recovery
    first_step: int
    is_lost: bool

    def run(
        self,
        cursor: Cursor | None,
        save: Callable[[Mapping[int, Any]], None],
        lockstep: Lockstep | None,
    ) -> None:
        """With the pool settled. `save` writes a checkpoint, with the states that it is given."""
        group, place, note = self.session.options.placement.group, None, None
        is_agreed = False
        # Whatever keeps the checkpoint from the folder, the weights alone may still get there.
        with suppress(Exception):
            is_agreed = lockstep is None or self._step_back_together(lockstep, cursor)
            if is_agreed and cursor and self.recovery.error is self.error:
                place = repr(self.checkpointer.place(cursor))
        with ExitStack() as stack:
            states = {} if self.is_lost else stack.enter_context(self.recovery.as_marked())
            if is_agreed:
                self._cut_shards()
            with suppress(Exception):
                places = group.all_gather(_TAG, place)
                if all(places) and len(set(places)) == 1:
                    with group.together():
                        save(states)
                        self.checkpointer.wait()
            if folder := self.checkpointer.folder:
                try:
                    note = self._kept_in(folder)
                except Exception as failure:
                    note = f"The run could not be saved: {summary(failure)}"
            with suppress(ProcessError):
                note = group.all_gather("the note on an error", note)[0]
        if note:
            self.error.add_note(note)

    def _step_back_together(self, lockstep: Lockstep, cursor: Cursor | None) -> bool:
        """Quiet processes may be at different events. All go to the first that one has not left.

        Returns whether they have the same weights there.
        """
        group, recovery = self.session.options.placement.group, self.recovery
        lockstep.share_late_writes()
        heard = group.all_gather(_TAG, (recovery.cut_short, lockstep.owes_stop, lockstep.strays))
        cut_short, owed_stops, strays = zip(*heard, strict=True)
        recovery.step_back_to(self.error, cut_short, lockstep.unconfirmed, cursor)
        if any(owed_stops):
            recovery.note_owed_stop()
        return all(each == strays[0] for each in strays)

    def _cut_shards(self) -> None:
        """Of the marked weights, since the root may ask for them."""
        session, placement = self.session, self.session.options.placement
        for name in placement.spread_names(session.graph):
            with suppress(Exception):
                session.store.get([name], placement.place)

    def _kept_in(self, folder: Folder) -> str | None:
        with suppress(Exception):
            folder.wait()
        session, saved_at = self.session, folder.newest_step()
        store, step = session.store, session.clock.steps
        resume = "starts afresh" if saved_at is None else f"goes on from step {saved_at}"
        if self.is_lost:
            return None if saved_at is None else self._put_back(folder)
        if step == saved_at:
            return f"The run is saved at step {step}."
        if step == self.first_step:
            return None
        with store.lock:
            weights = {name: store.peek(name) for name in store.names()}
            if name := not_finite(session, weights):
                return f"Nothing was saved, since {name!r} is not finite. A resume {resume}."
            path = folder.add_rescued(step, weights)
        return (
            f"No exact checkpoint could be made here, so a resume {resume}. The weights after "
            f"step {step} are in {path}, which parameters.load opens."
        )

    def _put_back(self, folder: Folder) -> str:
        session, saved = self.session, read_newest(folder.path)
        for name in (*session.trained, *session.buffers):
            session.store.write(name, saved.weights[name])
        session.clock.steps = saved.run["step"]
        return (
            f"The pool now holds the weights of step {session.clock.steps}, from {saved.path}. "
            "Call train with that folder, or run the script again, to resume from there."
        )
