"""The loop of a run of several processes: what a handler does in one of them holds for all."""

from typing import Any

from oarlock.distributed.agreement import TEAM
from oarlock.distributed.arrays import checksum
from oarlock.parameters.pool import store_of
from oarlock.readers.transforms.sharding import new_split
from oarlock.trainer.checkpoints.checkpointer import Checkpointer
from oarlock.trainer.data.cursor import Position
from oarlock.trainer.data.global_batch import TeamFeeder
from oarlock.trainer.devices.team import ManyProcesses, copy_weights
from oarlock.trainer.devices.team_guard import TeamGuard
from oarlock.trainer.events import BaseEvent, BeginTraining, StopTraining
from oarlock.trainer.loop import Loop


class TeamLoop(Loop):
    """One process's call of `train()`."""

    def run(self, num_passes: int) -> None:
        with TEAM.together():
            facts = {"the number of steps so far": self.progress.steps}
            TEAM.require_same("the first event", facts)
            self._is_watched = any(TEAM.meet("the first event", bool(self.handlers)))
            super().run(num_passes)

    def _make_guard(self) -> TeamGuard:
        assert isinstance(self._placement, ManyProcesses)
        guard = TeamGuard()
        self.feeder = TeamFeeder(self.feeder, self._placement.dealers, guard)
        return guard

    def _run_and_save(self, num_passes: int) -> bool:
        # No process may end, by a signal or an error, while the root is still writing.
        with TEAM.together():
            return super()._run_and_save(num_passes)

    def _resume(self, keeper: Checkpointer, position: Position, num_passes: int) -> None:
        with new_split():
            super()._resume(keeper, position, num_passes)

    def _run_pass(self, position: Position) -> None:
        with new_split():
            super()._run_pass(position)

    def _announce(self, event: BaseEvent) -> None:
        if not self._is_watched:
            return
        store, names = store_of(self.pool), list(self.model.graph.parameters)
        # This also finds a divergence, which all must look into at the same time.
        before = store.peek(names)
        stop = None
        try:
            with new_split():
                super()._announce(event)
        except StopTraining as request:
            stop = request
        triples = zip(names, before, store.peek(names), strict=True)
        written = {name: checksum(new) for name, old, new in triples if _differs(old, new)}
        stops, writes = zip(
            *TEAM.meet(f"the event {type(event).__name__}", (stop is not None, written)),
            strict=True,
        )
        for name in names if any(writes) else ():
            sums = [each.get(name) for each in writes]
            if len(set(sums)) > 1:
                copy_weights(store, name, [each is not None for each in sums].index(True))
        if isinstance(event, BeginTraining):
            # The norms are part of the program, and often only the root has the log that asks.
            asked = self.progress.step.settings.gradient_norms
            if any(TEAM.meet("the first event", asked)):
                self.report_gradient_norms()
        if any(stops):
            raise stop or StopTraining


def _differs(old: Any, new: Any) -> bool:
    """An array that was only lent out is a new one too."""
    return old is not new and (old.is_deleted() or checksum(old) != checksum(new))
