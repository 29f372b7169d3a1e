"""Noticing an edit to a copy of a parameter that is then thrown away, as in `pool[name][0] = 0`.

A copy cannot be read-only, since `pool[name] *= 2` edits one before it assigns it. So a handler's
copies are watched instead.
"""

import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError


class _Current(threading.local):
    watch: "CopyWatch | None" = None


_current = _Current()


class CopyWatch:
    """Follows the copies that this thread takes of one pool's parameters, while it is `active`.

    An edited copy is lost if nothing refers to it any more, its name has not been assigned, and
    nothing else was assigned while it lived.
    """

    def __init__(self, owner: object) -> None:
        self.active = False
        self._owner = owner
        self._copies: dict[str, list[weakref.finalize[..., Any]]] = {}
        self._lost: set[str] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make it this thread's watch, inside the block."""
        outer, _current.watch = _current.watch, self
        try:
            yield
        finally:
            _current.watch = outer

    def finish(self) -> None:
        """Stop following the copies taken so far, and raise if an edit to one was lost."""
        self.active = False
        if self._copies:
            lost = sorted(self._lost)
            for name in list(self._copies):
                self._forget(name)
            if lost:
                raise ArgumentError(
                    f"A handler wrote into its copy of parameter {lost[0]!r} and then dropped it, "
                    "so the write would be lost. Treat parameters[name] as read-only, or assign it "
                    "back: `w = parameters[name]; w[0] = 0; parameters[name] = w`. For a scratch "
                    "array, take parameters[name].copy()."
                )

    def _follow(self, name: str, copy: NDArray[Any]) -> NDArray[Any]:
        memory = copy.reshape(-1).view(np.uint8).data
        # Every view of the result keeps `root` alive, and `memory` outlives it.
        root = np.frombuffer(memory, np.uint8)
        check = weakref.finalize(root, self._compare, name, memory, zlib.crc32(memory))
        self._copies.setdefault(name, []).append(check)
        return root.view(copy.dtype).reshape(copy.shape)

    def _compare(self, name: str, memory: memoryview, checksum: int) -> None:
        if zlib.crc32(memory) != checksum:
            self._lost.add(name)

    def _forget(self, name: str) -> None:
        for check in self._copies.pop(name, ()):
            check.detach()
        self._lost.discard(name)


def watched(owner: object, name: str, copy: NDArray[Any]) -> NDArray[Any]:
    """`copy`, followed if the pool that has this `owner` is being watched."""
    watch = _current.watch
    if watch and watch.active and watch._owner is owner and copy.size and not copy.dtype.hasobject:
        return watch._follow(name, copy)
    return copy


def note_assigned(name: str) -> None:
    """A pool has been given values for `name`, so the edits to its copies have had their use."""
    if watch := _current.watch:
        watch._forget(name)
        # Any copy that still lives may have gone into those values.
        for check in (check for checks in watch._copies.values() for check in checks):
            check.detach()
