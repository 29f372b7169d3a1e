"""What a checkpoint holds of a run, and putting that back."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, CheckpointError
from oarlock.base.files import as_path
from oarlock.parameters.checkpoints import Saved, checkpoint_files, list_checkpoints, read_newest
from oarlock.parameters.store import Store
from oarlock.proto import ModelConfig
from oarlock.topology.migrations import migrated
from oarlock.trainer.checkpoints import Checkpoints
from oarlock.trainer.checkpoints.codec import decode, encode
from oarlock.trainer.checkpoints.folder import Folder
from oarlock.trainer.checkpoints.retired import without_retired_parameters
from oarlock.trainer.data.cursor import Phase, Position, Trace
from oarlock.trainer.data.generators import random_state
from oarlock.trainer.data.replay import Source, replay_earlier_passes
from oarlock.trainer.metrics import MetricTotals
from oarlock.trainer.progress import Progress
from oarlock.trainer.rules.base import state_arrays
from oarlock.trainer.runtime.model import Model

_WAY_OUT = "Resume with what it was made with, or give this run a folder of its own."


class Checkpointer:
    """The checkpoints of one `train()` call."""

    def __init__(
        self,
        options: Checkpoints,
        model: Model,
        progress: Progress,
        store: Store,
        settings: dict[str, Any],
        owners: Sequence[object],
    ) -> None:
        """`settings` must not change on a resume. Of `owners`, those with a state are saved."""
        self._options = options
        self._model = model
        self._progress = progress
        self._store = store
        self._settings = settings
        self._owners = _with_state(owners)
        self._saved: Saved | None = None
        self._latest: tuple[object, ...] | None = None
        self._random_at_first: Any = None
        self._rank, self._processes = 0, 1

    def open(self) -> None:
        """Take the folder."""
        self._folder = Folder(as_path(self._options.folder).absolute(), self._options.keep)

    def close(self, *, wait: bool) -> None:
        """Give the folder up, after the latest save if there is time to `wait`."""
        try:
            if wait:
                self._folder.wait()
        finally:
            self._folder.close()

    def check_states(self) -> None:
        """Refuse a state that cannot be stored now, and not at the first save."""
        for name, owner in self._owners.items():
            encode(owner.state_dict(), {}, name)

    def follow(self, position: Position) -> None:
        """Have a new pass, whose reader is about to be called, keep what a resume needs."""
        position.trace = Trace()
        self._random_at_first = self._random_at_first or random_state()

    def catch_up(self, position: Position, reader: Source) -> None:
        """Bring a reader with a state of its own to the start of the pass, if that is asked for."""
        if self._options.replay_all:
            replay_earlier_passes(position, self._random_at_first, reader)

    def is_due(self) -> bool:
        """Whether to save after the latest batch. It raises if an earlier save has failed."""
        self._raise_error()
        every = self._options.every
        return every is not None and self._progress.steps % every == 0

    def save(self, position: Position, ahead: int) -> None:
        """Copy the run, which has read `ahead` more batches, and write it in the background."""
        # Before its first batch, a pass has nothing to add to the checkpoint of the one before.
        if self._latest != (place := self._place(position)) and position.trace and position.batches:
            self._write(position, ahead, self._progress.state, [])
            self._latest = place

    def restore(self, *, last_time: bool = False) -> Position | None:
        """Put the newest checkpoint back, if any. It can be done again until `last_time`."""
        saved = self._saved or self._read()
        self._saved = None if last_time else saved
        if saved is None:
            return None
        run, progress = saved.run, self._progress
        with self._store.lock, progress.step.placement.making_state():
            # As the first step would, this makes them float32, so that no precision is lost.
            self._store.take(progress.step.changed)
            for name in self._store.names():
                if name in saved.weights:
                    self._store.write(name, saved.weights[name])
            progress.state = _restored(progress.state, self._optimizer_state(progress.state), saved)
            if average := progress.average:
                average.values = _restored(average.values, self._averages(), saved)
            if window := progress.window:
                window.batches, window.updates = run["window"], run["updates"]
                if window.batches:
                    window.sums = _restored(window.sums, _numbered("window", window.sums), saved)
            progress.steps, progress.passes = run["step"], run["passes"]
        progress.update.load_state_dict(decode(run["update"], saved.arrays))
        for name, owner in self._owners.items():
            if name in run["states"]:
                owner.load_state_dict(decode(run["states"][name], saved.arrays))
        self._random_at_first = decode(run["random_at_first"], saved.arrays)
        tally = MetricTotals(self._model.reporter)
        tally.load_state_dict(decode(run["figures"], saved.arrays))
        position = Position(
            run["pass_id"],
            run["reader_pass"],
            tally,
            run["batches"],
            Phase(run["phase"]),
            run["begun"],
            Trace(**decode(run["trace"], saved.arrays)),
            str(saved.path) if self._options.check_data else None,
        )
        self._take_own_part(position, decode(run.get("other_processes", []), saved.arrays))
        self._latest = self._place(position)
        return position

    def _take_own_part(self, position: Position, others: Sequence[Any]) -> None:
        trace = position.trace
        if len(others) + 1 != self._processes:
            # Shards may mix in another order now, which matters only to an unfinished pass.
            position.regrouped = True
            if position.phase is not Phase.TRAINING:
                position.origin = None
        elif self._rank and trace:
            self._random_at_first, *own = others[self._rank - 1]
            trace.random_at_start, trace.random_now, trace.fingerprint = own

    def _raise_error(self) -> None:
        self._folder.raise_error()

    def _write(self, position: Position, ahead: int, state: Any, others: list[Any]) -> None:
        """`others` has, for each further process, what its own reader needs for a resume."""
        progress, store, trace = self._progress, self._store, position.trace
        assert trace is not None
        # Waiting first means that there is never more than one copy in memory.
        self._folder.wait()
        with store.lock:
            weights = {name: store.read(name) for name in store.names()}
            kept = self._optimizer_state(state) | self._averages()
            if progress.window and progress.window.batches:
                kept |= _numbered("window", progress.window.sums)
            arrays = {name: _on_host(each) for name, each in kept.items()}
        for name in progress.step.changed:
            if not np.isfinite(weights[name]).all():
                raise CheckpointError(
                    f"Parameter {name!r} was set to values that are not finite after step "
                    f"{progress.steps}, so no checkpoint was written."
                )
        trace.ahead, trace.random_now = ahead, random_state(position.generators)
        run = {
            "step": progress.steps,
            "updates": progress.updates,
            "window": progress.window.batches if progress.window else 0,
            "trained": list(progress.step.trained),
            "passes": progress.passes,
            "pass_id": position.pass_id,
            "reader_pass": position.reader_pass,
            "batches": position.batches,
            "phase": position.phase.value,
            "begun": position.begun,
            "settings": self._settings,
            "random_at_first": encode(self._random_at_first, arrays, "the reader"),
            "trace": encode(vars(trace), arrays, "the reader"),
            "other_processes": encode(others, arrays, "the reader"),
            "figures": encode(position.tally.state_dict(), arrays, "the pass"),
            "update": encode(progress.update.state_dict(), arrays, "the update equation"),
            "states": {
                name: encode(owner.state_dict(), arrays, name)
                for name, owner in self._owners.items()
            },
        }
        topology = self._model.graph.config.SerializeToString(deterministic=True)
        self._folder.save(progress.steps, partial(checkpoint_files, run, weights, arrays, topology))

    def _read(self) -> Saved | None:
        checkpoints = list_checkpoints(self._folder.path)
        if not checkpoints:
            return None
        saved = without_retired_parameters(read_newest(self._folder.path), self._model.graph.config)
        self._folder.damaged = checkpoints[checkpoints.index(saved.path) + 1 :]
        if difference := self._difference(saved):
            raise CheckpointError(f"Cannot resume from {saved.path}: {difference}. {_WAY_OUT}")
        for name in saved.run["states"].keys() - self._owners.keys():
            warnings.warn(
                f"{saved.path} holds the state of {name}, but this run has no such handler.",
                stacklevel=1,
            )
        return saved

    def _difference(self, saved: Saved) -> str | None:
        ours, theirs = self._model.graph.config, ModelConfig.FromString(saved.topology)
        if ours != (theirs := migrated(theirs, ours)):
            return f"its topology differs from this one{_where(ours, theirs)}"
        settings = {"accumulate": 1, "ema": None, **saved.run["settings"]}
        for name, value in self._settings.items():
            if (before := settings.get(name, value)) != value:
                return f"it was trained with {name}={before!r}, and this run has {value!r}"
        trained = saved.run.get("trained", self._model.graph.trainable)
        if others := set(trained) ^ set(self._progress.step.trained):
            return f"parameter {min(others)!r} is frozen in only one of the two runs"
        leaves = self._optimizer_state(self._progress.state)
        state = {name: _raw(each).shape for name, each in leaves.items()}
        stored = {
            name: each.shape for name, each in saved.arrays.items() if name.startswith("optimizer.")
        }
        if state != stored:
            return "its optimizer's state does not fit this update equation"
        return None

    def _optimizer_state(self, state: Any) -> dict[str, Any]:
        arrays = state_arrays(state, self._progress.step.trained)
        return {f"optimizer.{name}": each for name, each in arrays.items()}

    def _averages(self) -> dict[str, Any]:
        average = self._progress.average
        pairs = zip(average.names, average.values, strict=True) if average else ()
        return {f"average.{name}": each for name, each in pairs}

    def _place(self, position: Position) -> tuple[object, ...]:
        return self._progress.steps, position.pass_id, position.phase, position.begun


def _with_state(candidates: Sequence[object]) -> dict[str, Any]:
    """By class name, so that other handlers can come and go between runs."""
    owners: dict[str, Any] = {}
    for candidate in candidates:
        owner: Any = getattr(candidate, "__self__", candidate)
        if not hasattr(owner, "state_dict") or any(owner is each for each in owners.values()):
            continue
        kind = _state_name(owner)
        if not hasattr(owner, "load_state_dict"):
            raise ArgumentError(f"{kind} has a state_dict, but no load_state_dict to resume with.")
        earlier = sum(_state_name(each) == kind for each in owners.values())
        owners[f"{kind} #{earlier + 1}" if earlier else kind] = owner
    return owners


def _state_name(owner: object) -> str:
    """A handler that wraps another gives that one's name."""
    return getattr(owner, "_state_name", type(owner).__name__)


def _numbered(stem: str, tree: Any) -> dict[str, Any]:
    return {f"{stem}.{at}": leaf for at, leaf in enumerate(jax.tree.leaves(tree))}


def _restored(tree: Any, leaves: dict[str, Any], saved: Saved) -> Any:
    """`tree` with stored values. `leaves` are its own, in order, under their stored names."""
    stored = [_like(leaf, saved.arrays[name]) for name, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(tree), stored)


def _where(ours: ModelConfig, theirs: ModelConfig) -> str:
    for what, field in (("layer", "layers"), ("parameter", "parameters")):
        first, second = ({each.name: each for each in getattr(c, field)} for c in (ours, theirs))
        for name in {**first, **second}:
            if first.get(name) != second.get(name):
                return f", first in {what} {name!r}"
    return ""


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _on_host(leaf: Any) -> NDArray[Any]:
    return np.array(_raw(leaf), order="C")


def _like(leaf: Any, stored: NDArray[Any]) -> Any:
    array = jax.device_put(stored.copy())
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )
