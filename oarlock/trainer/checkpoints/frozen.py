"""Frozen weights, which a run's folder holds once and all its checkpoints refer to."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from oarlock.parameters.checkpoints import Base, Saved
from oarlock.parameters.files import on_host
from oarlock.trainer.checkpoints.folder import Folder
from oarlock.trainer.session import Session

# Less than this saves too little to be worth a checkpoint that does not stand alone.
_LEAST_BYTES = 64 << 10
_LEAST_SHARE = 0.1


class FrozenWeights:
    """Knows which weights are still as some base has them, without looking at their values."""

    def __init__(self, session: Session, folder: Folder) -> None:
        self._session, self._folder = session, folder
        self._bases: dict[str, Base] = {}
        self._versions: dict[str, object] = {}
        self._equal: WeakValueDictionary[tuple[str, Base], NDArray[Any]] = WeakValueDictionary()

    def adopt(self, saved: Saved) -> None:
        """The pool has just been given the weights of this checkpoint."""
        store = self._session.store
        with store.lock:
            self._versions = self._versions_now()
            self._bases = {
                name: base
                for name, base in saved.bases.items()
                if name in self._versions and _same_form(store.peek(name), saved.weights[name])
            }

    def stored(self) -> dict[str, Base]:
        """The base of each weight that has one. New bases are written now, under the pool's lock.

        A weight that has changed since the last save gets none, as it is likely to change again.
        """
        store, before, self._versions = self._session.store, self._versions, self._versions_now()
        steady = [name for name, now in self._versions.items() if before.get(name, now) == now]
        present = self._folder.bases() if self._bases else []
        kept = {name: self._bases[name] for name in steady if name in self._bases}
        self._bases = {name: base for name, base in kept.items() if base.file in present}
        sizes = {name: store.peek(name).nbytes for name in store.names() if name not in self._bases}
        new = [name for name in steady if name in sizes]
        if sum(map(sizes.__getitem__, new)) >= max(
            _LEAST_BYTES, _LEAST_SHARE * sum(sizes.values())
        ):
            arrays = {name: store.peek(name) for name in new}
            base = self._folder.add_base(arrays, {each.file for each in kept.values()})
            self._bases |= dict.fromkeys(new, base)
        return dict(self._bases)

    def repeated_in(self, weights: Mapping[str, NDArray[Any]]) -> list[str]:
        """The names of those of a handler's `weights` that equal their base, after `stored`."""
        store, names = self._session.store, [name for name in weights if name in self._bases]
        # A handler keeps the same arrays over many saves, and they are compared once.
        with store.lock:
            for name in names:
                key, array = (name, self._bases[name]), weights[name]
                if self._equal.get(key) is not array and _same_bits(array, store.peek(name)):
                    self._equal[key] = array
        return [
            name for name in names if self._equal.get((name, self._bases[name])) is weights[name]
        ]

    def _versions_now(self) -> dict[str, object]:
        session, store = self._session, self._session.store
        moving = {*session.trained, *session.buffers}
        return {name: store.version(name) for name in store.names() if name not in moving}


def _same_form(first: Any, second: Any) -> bool:
    return bool(first.dtype == second.dtype and first.shape == second.shape)


def _same_bits(first: Any, second: Any) -> bool:
    a, b = (np.ascontiguousarray(on_host(it)).reshape(-1).view(np.uint8) for it in (first, second))
    return _same_form(first, second) and np.array_equal(a, b)
