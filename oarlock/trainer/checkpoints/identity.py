"""Telling the run in a folder from another that only has the same model.

A checkpoint lists the run's stages: the rules, settings and losses that it was trained with, and
from which pass. So a script that changes the rate between two calls can be started again.
"""

import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.base.errors import CheckpointError
from oarlock.base.urls import Location
from oarlock.parameters.checkpoints import Saved
from oarlock.trainer.checkpoints.lineage import Visit, lineage_of
from oarlock.trainer.checkpoints.refitting import injected_settings, refitted
from oarlock.trainer.data.cursor import Phase
from oarlock.trainer.rules.fingerprints import Fingerprint, digest, numbers_in
from oarlock.trainer.session import Session

Stage = dict[str, Any]

_RULES_LIBRARIES = ("oarlock", "jax", "optax", "python")
_LIBRARIES = (*_RULES_LIBRARIES, "equinox", "flax", "peft", "torch", "transformers")
_OWN_FOLDER = "give this run a folder of its own"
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
        self._has_other_settings = False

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
                lineage.visits[self._folder] = Visit(lineage.steps, edits, trained_by)

    def begin(self, path: Location) -> None:
        """The folder holds no checkpoint."""
        self._folder, self._stage = str(path.resolve()), _stage_of(self._session)

    def fitted(self, saved: Saved) -> Saved:
        """The checkpoint with its rules' state as they now need it. Another rule is refused."""
        self._stage = ours = _stage_of(self._session)
        if not (theirs := saved.run.get("identity", {}).get("latest")):
            return refitted(saved, self._session, None, upgraded=False)
        upgraded = _is_upgraded(ours, theirs, _RULES_LIBRARIES)
        for new, old in _rules(ours, theirs):
            is_other = new.kind != old.kind or (new.own != old.own and new.code != old.code)
            if is_other and not upgraded:
                raise CheckpointError(
                    f"Cannot resume from {saved.path}: it was trained with the rule {_named(old)}, "
                    f"and this run has {_named(new)}. Resume with that rule, or {_OWN_FOLDER}."
                )
            if is_other and (new.kind, new.own) != (old.kind, old.own):
                _warn(f"The run in {saved.path} had the rule {_named(old)}, and now {_named(new)}.")
        return refitted(saved, self._session, theirs, upgraded=upgraded)

    def admit(self, path: Location, saved: Saved) -> None:
        """Before the pool is touched: refuse what would mislead, and say what is of note."""
        run, ours, folder = saved.run, self._stage, str(path.resolve())
        stored = {"stages": [], "start": None, "offset": 0} | run.get("identity", {})
        visit = self._lineage.visits.get(folder)
        self._require_no_later_training(folder, saved, visit, stored["start"])

        passes = run["pass_id"] + (run["phase"] == Phase.ENDED.value)
        is_done = passes >= self._num_passes
        if is_done and visit and visit.trained_by is self._session.clock:
            raise CheckpointError(
                f"This trainer has trained this pool for {_passes(passes)} in {folder}, and "
                f"num_passes is {self._num_passes}, so there is nothing to do. With a checkpoint, "
                "num_passes counts from the start of the run: raise it to go on."
            )
        stages = stored["stages"]
        asked_for = [each for each in stages if each["from_pass"] < self._num_passes]
        if theirs := (asked_for if is_done else stages)[-1:]:
            self._compare(folder, ours, theirs[0])
        # A script's later stage may start from what an earlier call has just loaded.
        if is_done and not (visit and run["pass_id"] >= self._num_passes):
            self._require_same_settings(folder, f"has had its {_passes(passes)}")
        if is_done:
            _say(f"The run in {folder} has had {_passes(passes)}, so it is loaded and not trained.")
        self._folder, self._stages = folder, stages
        self._first_step, self._first_pass = run["step"], passes
        self._start = self._lineage.steps if stored["start"] is None else stored["start"]
        self._offset = stored["offset"]

    def note_stop(self) -> None:
        """A handler has ended the call. If it did so at once, the run was finished."""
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
        return {"stages": stages, "latest": latest, "start": self._start, "offset": self._offset}

    def _compare(self, folder: str, ours: Stage, theirs: Stage) -> None:
        """A library's upgrade changes traces and bytecode, which then tell nothing."""
        if not _is_upgraded(ours, theirs, _LIBRARIES):
            for name, traced in ours["losses"].items():
                if theirs["losses"].get(name, traced) != traced:
                    _warn(
                        f"The function of {name!r} computes something else than it did in the run "
                        f"in {folder}, whose weights are used. To start anew, {_OWN_FOLDER}."
                    )
        if not _is_upgraded(ours, theirs, _RULES_LIBRARIES):
            pairs = list(_rules(ours, theirs))
            for new, old in pairs:
                if new.code != old.code:
                    _warn(f"The code of the rule {_named(new)} has changed since {folder} had it.")
            differ = any(new.settings != old.settings for new, old in pairs)
        else:
            differ = any(
                new.settings != old.settings
                for new, old in _rules(ours, theirs)
                if not (new.own or "Optax" in new.kind)
            )
        others = any(ours[name] != theirs[name] for name in ("options", "injected"))
        self._has_other_settings = differ or others

    def _require_same_settings(self, folder: str, ending: str) -> None:
        if self._has_other_settings:
            raise CheckpointError(
                f"The run in {folder} {ending} with another learning rate or other settings, so "
                f"these would train nothing. To use them, let it train longer, or {_OWN_FOLDER}. "
                "For its weights, call parameters.load."
            )

    def _require_no_later_training(
        self, folder: str, saved: Saved, visit: Visit | None, start: int | None
    ) -> None:
        """A script may train before it comes to the folder, as it did when the run began."""
        store, steps = self._session.store, self._lineage.steps
        has_trained = steps != visit.steps if visit else start is not None and steps > start
        was_edited = visit is not None and store.edits() not in (visit.edits, None)
        if not (has_trained or was_edited) or all(
            np.array_equal(store.read(name), saved.weights.get(name, ()))
            for name in self._session.trained
        ):
            return
        if has_trained:
            raise CheckpointError(
                f"This pool has been trained outside the run in {folder}, and resuming that run "
                f"would undo it. To go on from the pool, {_OWN_FOLDER}. To go on from the folder, "
                "pass a fresh pool."
            )
        _warn(f"The pool was changed since its last train(). The run in {folder} undoes that.")


def _stage_of(session: Session) -> Stage:
    options, graph = session.options, session.graph
    pins = {
        name: graph.code[name].pin for name in graph.code.keys() & graph.needed_for(graph.costs)
    }
    gradient = options.gradient and numbers_in(options.gradient)
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    rules = [each.unwrapped for each in session.rules]
    return {
        "rules": [
            list(m.fingerprint(it)) for m, it in zip(options.rule_makers, rules, strict=True)
        ],
        "injected": injected_settings(session),
        "options": digest((options.clip_norm, options.precision, gradient)),
        "losses": {name: pin.digest for name, pin in sorted(pins.items()) if pin and pin.digest},
        "versions": {name: str(it) for name, it in versions.items() if it}
        | {"python": ".".join(platform.python_version_tuple()[:2])},
    }


def _rules(ours: Stage, theirs: Stage) -> Iterator[tuple[Fingerprint, Fingerprint]]:
    for new, old in zip(ours["rules"], theirs["rules"], strict=False):
        yield Fingerprint(*new), Fingerprint(*old)


def _is_upgraded(ours: Stage, theirs: Stage, libraries: tuple[str, ...]) -> bool:
    new, old = ours["versions"], theirs["versions"]
    return any(new[name] != old[name] for name in libraries if name in new and name in old)


def _named(rule: Fingerprint) -> str:
    first, *parts = [*rule.kind, *rule.own]
    return f"{first} ({', '.join(parts)})" if parts else first


def _passes(count: int) -> str:
    return f"{count} pass{'es' * (count != 1)}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _say(message: str) -> None:
    if not _QUIET.get():
        print(message, file=sys.stderr)
