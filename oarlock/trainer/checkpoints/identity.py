"""Telling the run in a folder from another that only has the same model.

A checkpoint lists the run's stages: the rules, settings and losses that it was trained with, and
from which pass. So a script that changes the rate between two calls can be started again.

It also lists the stops: the calls that a handler ended and a later call went on from. Those have
passes left, which they must not train when the script is started again.
"""

import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.base.errors import CheckpointError
from oarlock.base.urls import Location
from oarlock.parameters.checkpoints import Saved
from oarlock.trainer.checkpoints.lineage import Visit, lineage_of
from oarlock.trainer.checkpoints.refitting import refitted
from oarlock.trainer.checkpoints.stages import (
    OWN_FOLDER,
    Stage,
    is_upgraded,
    require_same_rules,
    settings_differ,
    stage_of,
    warn_of_edits,
)
from oarlock.trainer.data.cursor import Phase
from oarlock.trainer.session import Session

_UNKNOWN: dict[str, Any] = {
    "stages": [],
    "start": None,
    "began_from": None,
    "offset": 0,
    "stops": [],
    "drifts": False,
}
_QUIET = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """For a caller that says itself when a run is finished."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


class Identity:
    """That of one `train()` call. Only the process that has the folder compares it."""

    def __init__(self, session: Session, num_passes: int) -> None:
        self._session, self._num_passes = session, num_passes
        self._lineage = lineage_of(session.store)
        self._folder: str | None = None
        self._stage: Stage = {}
        self._stages: list[Stage] = []
        self._first_step, self._first_pass = session.clock.steps, 0
        # The pool's steps when the run began, and how far they are ahead of the trainer's.
        self._start = self._lineage.steps
        self._offset = self._start - self._first_step
        # If the script had trained the pool by then, a checksum of its weights.
        self._began_from: int | None = None
        self._has_other_settings = False
        self._stopped_with: Stage | None = None
        # For each stop, its call's `num_passes` and the position of its stage.
        self._stops: list[list[int]] = []
        self._stops_passed = 0
        # Training changes the settings, so a later call's depend on what an earlier one loaded.
        self._drifts = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Surrounds the call, also one with no folder."""
        try:
            yield
        finally:
            clock, lineage = self._session.clock, self._lineage
            lineage.steps = self._offset + clock.steps
            if self._folder is not None:
                trained_by = clock if clock.steps > self._first_step else None
                edits = self._session.store.edits()
                call = self._num_passes, self._stopped_with, self._stops_passed
                lineage.visits[self._folder] = Visit(lineage.steps, edits, trained_by, *call)

    def begin(self, path: Location) -> None:
        """The folder holds no checkpoint."""
        self._folder, self._stage = str(path.resolve()), stage_of(self._session)
        self._began_from = _checksum(self._session) if self._lineage.steps else None

    def fitted(self, saved: Saved) -> Saved:
        """The checkpoint with its rules' state as they now need it. Another rule is refused."""
        self._stage = ours = stage_of(self._session)
        if not (theirs := saved.run.get("identity", {}).get("latest")):
            return refitted(saved, self._session, None, upgraded=False)
        require_same_rules(saved.path, ours, theirs)
        return refitted(saved, self._session, theirs, upgraded=is_upgraded(ours, theirs))

    def admit(self, path: Location, saved: Saved) -> bool:
        """Before the pool is touched: refuse what would mislead, and say what is of note.

        Returns whether this call is one of the run's stops.
        """
        run, ours, folder = saved.run, self._stage, str(path.resolve())
        stored = _UNKNOWN | run.get("identity", {})
        visit = self._lineage.visits.get(folder)
        self._require_no_later_training(folder, saved, visit, stored["start"])
        self._began_from = stored["began_from"]
        is_pretrained = not visit and 0 < self._lineage.steps <= (stored["start"] or 0)
        if is_pretrained and self._began_from not in (None, _checksum(self._session)):
            _warn(
                f"The run in {folder} began from other weights than this pool has been trained to, "
                f"and its own are used. To go on from the pool, {OWN_FOLDER}."
            )

        passes = run["pass_id"] + (run["phase"] == Phase.ENDED.value)
        stages, self._drifts = stored["stages"], stored["drifts"]
        is_stop = self._follow_stops(stages, stored["stops"], visit)
        is_done = is_stop or passes >= self._num_passes
        if is_done and visit and visit.trained_by is self._session.clock:
            raise CheckpointError(
                f"This trainer has trained this pool for {_passes(passes)} in {folder}, and "
                f"num_passes is {self._num_passes}, so there is nothing to do. With a checkpoint, "
                "num_passes counts from the start of the run: raise it to go on."
            )
        asked_for = [each for each in stages if each["from_pass"] < self._num_passes]
        if not is_stop and (theirs := (asked_for if is_done else stages)[-1:]):
            warn_of_edits(folder, ours, theirs[0])
            self._has_other_settings = settings_differ(ours, theirs[0])
        trained = run["pass_id"] + (run["phase"] != Phase.TRAINING.value)
        is_later_call = visit is not None and visit.num_passes < self._num_passes
        if trained >= self._num_passes and not (is_later_call and self._drifts):
            self._require_same_settings(folder, f"has had its {_passes(trained)}")
        if is_stop:
            _say(
                f"The run in {folder} has gone on since a handler ended this call, so it is loaded "
                "and not trained. To train it on from here, raise num_passes."
            )
        elif is_done:
            _say(f"The run in {folder} has had {_passes(passes)}, so it is loaded and not trained.")
        self._folder, self._stages = folder, stages
        self._first_step, self._first_pass = run["step"], passes
        self._start = self._lineage.steps if stored["start"] is None else stored["start"]
        self._offset = stored["offset"]
        return is_stop

    def note_stop(self) -> None:
        """A handler has ended the call. If it did so at once, the run was finished."""
        if self._stage:
            self._stopped_with = self._stage_now()
        if self._stages and self._session.clock.steps == self._first_step:
            self._require_same_settings(str(self._folder), "was ended by a handler")
            _say(f"A handler has ended the run in {self._folder}, so it is loaded and not trained.")

    def stored(self) -> dict[str, Any]:
        """For a checkpoint's manifest."""
        stages = self._stages
        is_new = not stages or {**stages[-1], "from_pass": 0} != {**self._stage, "from_pass": 0}
        if is_new and self._session.clock.steps > self._first_step:
            stages = [*stages, {**self._stage, "from_pass": self._first_pass}]
        states = zip(self._session.rules, self._session.get_state().opt_states, strict=True)
        latest = {**self._stage, "states": [list(rule.named_state(it)) for rule, it in states]}
        self._drifts = self._drifts or self._stage_now() != self._stage
        return {
            "stages": stages,
            "latest": latest,
            "start": self._start,
            "began_from": self._began_from,
            "offset": self._offset,
            "stops": self._stops,
            "drifts": self._drifts,
        }

    def _stage_now(self) -> Stage:
        """The call's stage, with what handlers and equations have made of the rules' settings."""
        session, began = self._session, self._stage["rules"]
        rules = [
            [*fields, maker.settings_now(rule.unwrapped) or settings]
            for maker, rule, (*fields, settings) in zip(
                session.options.rule_makers, session.rules, began, strict=True
            )
        ]
        return {**self._stage, "rules": rules}

    def _follow_stops(
        self, stages: list[Stage], stops: list[list[int]], visit: Visit | None
    ) -> bool:
        """Whether this call is the next of the stops. The call before may become one."""
        self._stops, self._stops_passed = stops, visit.stops if visit else 0
        if ahead := stops[self._stops_passed :]:
            num_passes, at = ahead[0]
            is_alike = (visit and self._drifts) or not settings_differ(self._stage, stages[at])
            if num_passes == self._num_passes and is_alike:
                self._stops_passed += 1
                return True
        # The same call once more, as when a notebook's cell is run again, only goes on.
        if visit and visit.stopped_with and stages and not ahead:
            is_other = all(
                settings_differ(self._stage, it) for it in (stages[-1], visit.stopped_with)
            )
            if is_other or visit.num_passes != self._num_passes:
                self._stops = [*stops, [visit.num_passes, len(stages) - 1]]
                self._stops_passed += 1
        return False

    def _require_same_settings(self, folder: str, ending: str) -> None:
        if self._has_other_settings:
            raise CheckpointError(
                f"The run in {folder} {ending} with another learning rate or other settings, so "
                f"these would train nothing. To use them, let it train longer, or {OWN_FOLDER}. "
                "For its weights, call parameters.load."
            )

    def _require_no_later_training(
        self, folder: str, saved: Saved, visit: Visit | None, start: int | None
    ) -> None:
        """A script may train before it comes to the folder, as it did when the run began."""
        store, steps = self._session.store, self._lineage.steps
        has_trained = steps != visit.steps if visit else start is not None and steps > start
        was_edited = visit is not None and store.edits() != visit.edits
        if not (has_trained or was_edited) or all(
            np.array_equal(store.read(name), saved.weights.get(name, ()))
            for name in self._session.trained
        ):
            return
        if has_trained:
            raise CheckpointError(
                f"This pool has been trained outside the run in {folder}, and resuming that run "
                f"would undo it. To go on from the pool, {OWN_FOLDER}. To go on from the folder, "
                "pass a fresh pool."
            )
        _warn(f"The pool was changed since its last train(). The run in {folder} undoes that.")


def _checksum(session: Session) -> int:
    total = 0
    for name in session.trained:
        total = zlib.crc32(session.store.read(name).reshape(-1).view(np.uint8).data, total)
    return total


def _passes(count: int) -> str:
    return f"{count} pass{'es' * (count != 1)}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _say(message: str) -> None:
    if not _QUIET.get():
        print(message, file=sys.stderr)
