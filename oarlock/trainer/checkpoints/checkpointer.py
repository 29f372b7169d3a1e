"""When a run is saved, and putting it back. Of several processes, the root owns the folder."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.backend.native.memory import release_scratch
from oarlock.base.errors import CheckpointError
from oarlock.base.leniency import LENIENT
from oarlock.base.shards import LazyArray
from oarlock.base.urls import Location, as_location
from oarlock.distributed.arrays import packed, unpacked
from oarlock.parameters.checkpoints import Saved, array_in, checkpoint_files, read_newest
from oarlock.trainer.checkpoints import Checkpoints, contents, sharded
from oarlock.trainer.checkpoints.codec import decode, encode
from oarlock.trainer.checkpoints.folder import Folder
from oarlock.trainer.checkpoints.frozen import FrozenWeights
from oarlock.trainer.checkpoints.identity import Identity
from oarlock.trainer.checkpoints.inner_handlers import InnerHandlers
from oarlock.trainer.checkpoints.pairing import with_states_paired
from oarlock.trainer.checkpoints.regrouped import with_costs_regrouped
from oarlock.trainer.checkpoints.retired import without_retired_parameters
from oarlock.trainer.checkpoints.scores import scored
from oarlock.trainer.checkpoints.stateful import ReadyMade, Stateful, statefuls
from oarlock.trainer.data.cursor import Cursor, Phase, Trace
from oarlock.trainer.data.generators import random_state
from oarlock.trainer.data.replay import Source, replay_earlier_passes
from oarlock.trainer.metrics import MetricTotals
from oarlock.trainer.session import Session

_TAG = "a checkpoint"
_WAY_OUT = "Resume with what it was made with, or give this run a folder of its own."


class Checkpointer:
    """The checkpoints of one `train()` call.

    Args:
        settings: What must not change on a resume.
        owners: The handlers and update equations. Those that have a `state_dict` are saved.

    Attributes:
        folder: Once it is open, in the root.
        handlers: Its own, which must get the run's events.
        unfinished: What `Recovery` notes of an event that a handler's error has cut short.
        is_overtaken: A later call of the script has gone on with the run, so this one only loads.
    """

    def __init__(
        self,
        options: Checkpoints,
        session: Session,
        settings: dict[str, Any],
        owners: Sequence[object],
        identity: Identity,
    ) -> None:
        self.identity = identity
        self.unfinished: dict[str, Any] = {}
        self.is_overtaken = False
        self._options = options
        self._session = session
        self._group = session.options.placement.group
        self._settings = settings
        self._keeper = options._keeper()
        self.handlers = [self._keeper] if self._keeper else []
        self._statefuls = statefuls([*owners, *self.handlers])
        self.inner = InnerHandlers(owners, self._statefuls.values())
        self.folder: Folder | None = None
        # The folder, if weights are spread over the processes and each of them has it.
        self._common: Location | None = None
        self._frozen: FrozenWeights | None = None
        self._saved_at = time.monotonic()
        self._saved: Saved | None = None
        self._latest: tuple[object, ...] | None = None
        self._random_at_first: Any = None

    @property
    def is_restoring(self) -> bool:
        """Whether the checkpoint will be put back once more."""
        return self._saved is not None

    def open(self) -> None:
        """Take the folder."""
        session, path = self._session, as_location(self._options.folder).absolute()
        if self._group.rank == 0:
            self.folder = Folder(path, self._options.keep, self._options.keep_best or 0)
            self._frozen = FrozenWeights(session, self.folder)
        try:
            spreads = session.options.placement.spread_names(session.graph)
            if spreads and sharded.all_have(self._group, path, self.folder):
                self._common = path
        except BaseException:
            self.close(wait=False)
            raise

    def wait(self) -> None:
        """Let the latest save end."""
        if self.folder:
            self.folder.wait()

    def close(self, *, wait: bool) -> None:
        """Give the folder up, after the latest save if there is time to `wait`."""
        if self.folder:
            try:
                if wait:
                    self.folder.wait()
            finally:
                self.folder.close()

    def check_states(self) -> None:
        """Refuse a state that cannot be stored now, and not at the first save."""
        for name, each in self._statefuls.items():
            encode(each.state_dict(), {}, name)

    def copied_states(self) -> dict[int, Any]:
        """All that a save would now store, by the ids of their owners."""
        owners = self._statefuls | self.inner.in_use()
        return {id(each): _copied_state(name, each) for name, each in owners.items()}

    def follow(self, cursor: Cursor) -> None:
        """Have a new pass, whose reader is about to be called, keep what a resume needs."""
        cursor.trace = Trace()
        self._random_at_first = self._random_at_first or random_state()

    def catch_up(self, cursor: Cursor, reader: Source) -> None:
        """Bring a reader with a state of its own to the start of the pass, if that is asked for."""
        if self._options.replay_all:
            replay_earlier_passes(cursor, self._random_at_first, reader)

    def is_round(self) -> bool:
        """Whether the latest step is one of those that `every` names."""
        every = self._options.every
        return every is not None and self._session.clock.steps % every == 0

    def is_due(self, roots_choice: Callable[[str, bool], bool] | None) -> bool:
        """Whether to save after the latest batch. It raises if an earlier save has failed."""
        if self.folder:
            self.folder.raise_error()
        if self.is_round():
            return True
        minutes = self._options.minutes
        if minutes is None and self._keeper is None:
            return False
        due = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        if self.folder and (score := self._score()) is not None:
            due = due or self.folder.is_among_the_best(score)
        # The root's clock and the root's folder decide for all.
        return roots_choice("whether a checkpoint is due", bool(due)) if roots_choice else due

    def save(self, cursor: Cursor, ahead: int, states: Mapping[int, Any]) -> None:
        """Copy the run, which has read `ahead` more batches, and write it in the background.

        `states`, by the id of their owner, are stored in place of what those would give now.
        """
        # Before its first batch, a pass has nothing to add to the checkpoint of the one before.
        if self._latest != (place := self.place(cursor)) and cursor.trace and cursor.batches:
            cursor.trace.ahead = ahead
            self._write(cursor, cursor.trace, states)
            self._latest, self._saved_at = place, time.monotonic()

    def restore(self, *, last_time: bool = False) -> Cursor | None:
        """Put the newest checkpoint back, if any. It can be done again until `last_time`."""
        saved = self._saved or self._from_root(self._read())
        self._saved = None if last_time else saved
        if saved is None:
            return None
        contents.restore_session(self._session, saved)
        if self._frozen:
            self._frozen.adopt(saved)
        run, decoded = saved.run, partial(decode, arrays=saved.arrays)
        LENIENT.set(run.get("lenient", True))
        # A handler that restores an inner one itself has the last word.
        for name, each in (self.inner.found | self._statefuls).items():
            if name in run["states"]:
                self.inner.note(each)
                each.load_state_dict(decoded(run["states"][name]))
        self._random_at_first = decoded(run["random_at_first"])
        self.unfinished = decoded(run.get("unfinished")) or {}
        self.is_overtaken = run["is_overtaken"]
        totals = MetricTotals(self._session.reporter)
        totals.load_state_dict(decoded(run["figures"]))
        cursor = Cursor(
            run["pass_id"],
            run["reader_pass"],
            totals,
            run["batches"],
            Phase(run["phase"]),
            run["begun"],
            trace := Trace(**decoded(run["trace"])),
            str(saved.path) if self._options.check_data else None,
        )
        others = decoded(run.get("other_processes", []))
        if len(others) + 1 != self._group.size:
            # Shards may mix in another order now, which matters only to an unfinished pass.
            cursor.regrouped = True
            if cursor.phase is not Phase.TRAINING:
                cursor.origin = None
        elif self._group.rank:
            self._random_at_first, *own = others[self._group.rank - 1]
            trace.random_at_start, trace.random_now, trace.fingerprint, *draws = own
            trace.draws = draws[0] if draws else None
        self._latest = self.place(cursor)
        return cursor

    def place(self, cursor: Cursor) -> tuple[object, ...]:
        """What tells one point of the run from another."""
        untested = cursor.trace.untested if cursor.trace else ()
        place = cursor.pass_id, cursor.phase, cursor.begun, untested, bool(self.unfinished)
        return self._session.clock.steps, *place

    def _write(self, cursor: Cursor, trace: Trace, states: Mapping[int, Any]) -> None:
        session, folder, frozen = self._session, self.folder, self._frozen
        if folder:
            # Waiting first means that there is never more than one copy in memory.
            folder.wait()
        trace.random_now = random_state(cursor.generators)
        others = self._others_readers(trace)
        with session.store.lock:
            release_scratch()
            spread = contents.spread_arrays(session) if self._common else {}
            arrays = contents.state_arrays(session, spread, keep=folder is not None)
            weights = contents.weights_of(session, frozen.stored(), spread) if frozen else {}
            common = self._common
            shards = sharded.write(session, common, folder, spread, arrays) if common else None
            # Until here, the root may have needed the others' shards.
            self._group.all_gather(_TAG)
        if folder is None or frozen is None:
            return
        owners, score = self._statefuls | self.inner.in_use(), self._score()
        run = {
            **contents.session_fields(session, arrays),
            "pass_id": cursor.pass_id,
            "reader_pass": cursor.reader_pass,
            "batches": cursor.batches,
            "phase": cursor.phase.value,
            "begun": cursor.begun,
            "settings": self._settings,
            "random_at_first": encode(self._random_at_first, arrays, "the reader"),
            "trace": encode(vars(trace), arrays, "the reader"),
            "other_processes": encode(others, arrays, "the reader"),
            "figures": encode(cursor.totals.state_dict(), arrays, "the pass"),
            **_states(owners, states, arrays, frozen),
            **(self._keeper.entries(score) if self._keeper else {}),
            "identity": self.identity.stored(),
            "unfinished": encode(self.unfinished, arrays, "the event"),
            "lenient": LENIENT.get(),
        }
        topology = session.graph.config.SerializeToString(deterministic=True)
        files = checkpoint_files(run, weights, arrays, topology, shards)
        folder.save(session.clock.steps, files, score)

    def _score(self) -> float | None:
        return self._keeper.score_of(self._session) if self._keeper else None

    def _others_readers(self, trace: Trace) -> list[Any]:
        """For each process but the root, what its own reader needs for a resume."""
        arrays: dict[str, Any] = {}
        own = self._random_at_first, trace.random_at_start, trace.random_now, trace.fingerprint
        note = encode((*own, trace.draws), arrays, "the reader") if self._group.rank else None
        _, payloads = self._group.all_gather_bytes(_TAG, None, packed(arrays, note))
        return [decode(note, arrays) for arrays, note in map(unpacked, payloads[1:])]

    def _read(self) -> Saved | None:
        if self.folder is None:
            return None
        if not (checkpoints := self.folder.checkpoints()):
            self.identity.begin(self.folder.path)
            return None
        saved = read_newest(self.folder.path, lazy=self._common is not None)
        saved = without_retired_parameters(saved, self._session.graph, self._session.options.freeze)
        # At a URL, another run may have saved since the listing. This one is then stopped later.
        sound = checkpoints.index(saved.path) + 1 if saved.path in checkpoints else len(checkpoints)
        self.folder.damaged = checkpoints[sound:]
        if self._keeper:
            self.folder.scores = self._keeper.scores_of(checkpoints[:sound])
        self.folder.spared = scored(checkpoints[:sound]).keys() - self.folder.scores.keys()
        _refuse(saved, contents.difference(self._session, self._settings, saved))
        saved = self.identity.fitted(saved)
        _refuse(saved, contents.misfit(self._session, saved))
        is_overtaken = self.identity.admit(self.folder.path, saved)
        saved = replace(saved, run={**saved.run, "is_overtaken": is_overtaken})
        saved = with_costs_regrouped(saved, self._session)
        return with_states_paired(saved, self._statefuls | self.inner.found)

    def _from_root(self, saved: Saved | None) -> Saved | None:
        """What the root has read."""
        if self._group.size == 1:
            return saved

        def encoded() -> bytes:
            if saved is None:
                return packed({})
            arrays = {f"w{name}": each for name, each in saved.weights.items()}
            arrays |= {f"a{name}": each for name, each in saved.arrays.items()}
            lazy = {name: it.recipe for name, it in arrays.items() if isinstance(it, LazyArray)}
            note = [str(saved.path), saved.run, saved.topology.hex(), saved.path.name, lazy]
            return packed({name: it for name, it in arrays.items() if name not in lazy}, note)

        arrays, note = unpacked(self._group.broadcast(_TAG, encoded))
        if self._group.rank == 0 or note is None:
            return saved
        own: dict[str, Any] = {name: each.copy() for name, each in arrays.items()}
        if common := self._common:
            own |= {
                name: array_in(common / note[3], json.loads(it)) for name, it in note[4].items()
            }
        weights, others = (
            {name[1:]: each for name, each in own.items() if name[0] == kind} for kind in "wa"
        )
        saved = Saved(Path(note[0]), note[1], weights, others, bytes.fromhex(note[2]))
        _refuse(saved, contents.misfit(self._session, saved))
        return saved


def _refuse(saved: Saved, difference: str | None) -> None:
    if difference:
        raise CheckpointError(f"Cannot resume from {saved.path}: {difference}. {_WAY_OUT}")


def _copied_state(name: str, owner: Stateful) -> Any:
    if isinstance(owner, ReadyMade):
        # These never change, and are known by their ids.
        return deepcopy(owner.state_dict(), {id(it): it for it in owner._final_weights().values()})
    arrays: dict[str, Any] = {}
    return decode(encode(owner.state_dict(), arrays, name), arrays)


def _states(
    owners: dict[str, Stateful],
    given: Mapping[int, Any],
    arrays: dict[str, Any],
    frozen: FrozenWeights,
) -> dict[str, Any]:
    """The manifest's entries for the states, and for the best weights if one restores those."""
    restored = [it._final_weights() for it in owners.values() if isinstance(it, ReadyMade)]
    best = {name: array for each in restored for name, array in each.items()}
    names: dict[int, str] = {}
    for name in frozen.repeated_in(best):
        names[id(best[name])] = stored = f"value.{len(arrays)}"
        arrays[stored] = name
    known = dict(names)
    own = {
        name: given[id(it)] if id(it) in given else it.state_dict() for name, it in owners.items()
    }
    states = {name: encode(state, arrays, name, names, known) for name, state in own.items()}
    if not best:
        return {"states": states}
    # They are usually part of a state, and then are not stored twice.
    encode([each for each in best.values() if id(each) not in names], arrays, "the best", names)
    return {"states": states, "best": {name: names[id(each)] for name, each in best.items()}}
