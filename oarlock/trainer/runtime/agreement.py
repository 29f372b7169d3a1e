"""Keeping several processes' weights the same."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from oarlock.base.shards import is_spread
from oarlock.distributed.arrays import checksum, packed, unpacked
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.group import ProcessGroup
from oarlock.parameters.store import Store


class AgreedArrays:
    """The device arrays that are known to be equal in all processes, as a program's results are."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def add(self, arrays: Iterable[Any]) -> None:
        """Take these for equal."""
        for each in arrays:
            if isinstance(each, jax.Array):
                self._arrays[id(each)] = each

    def has(self, array: Any) -> bool:
        """Whether it has been added."""
        return id(array) in self._arrays

    def add_results(self, state: Any) -> None:
        """Take all of a state for equal, if it is a step's result. A step adds only its count."""
        if self.has(getattr(state, "step", None)):
            self.add(jax.tree.leaves(state))

    def differing(self, tag: str, arrays: Sequence[Any]) -> list[int]:
        """The positions of those `arrays` that some process has with other values."""

        def compare(positions: list[int]) -> list[Any]:
            sums = [checksum(arrays[at]) if _is_whole(arrays, at) else None for at in positions]
            return self._group.all_gather(tag, (positions, sums))

        doubtful = [at for at, each in enumerate(arrays) if self._is_doubtful(each)]
        heard = compare(doubtful)
        if any(theirs != doubtful for theirs, _ in heard):
            doubtful = sorted({at for theirs, _ in heard for at in theirs})
            heard = compare(doubtful)
        columns = zip(doubtful, *(sums for _, sums in heard), strict=True)
        different = [at for at, *sums in columns if len(set(sums)) > 1]
        if not different:
            self.add(arrays[at] for at in doubtful)
        return different

    def _is_doubtful(self, array: Any) -> bool:
        return not self.has(array) and not is_spread(array)


def _is_whole(arrays: Sequence[Any], at: int) -> bool:
    return at < len(arrays) and not is_spread(arrays[at])


def broadcast_weight(group: ProcessGroup, store: Store, name: str, source: int) -> None:
    """Give every process the parameter as process `source` has it."""
    data = group.broadcast(f"parameter {name!r}", lambda: packed({name: store.read(name)}), source)
    store.write(name, unpacked(data)[0][name])


class Writes:
    """Finds which weights are written from its making on."""

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        self._store = store
        with store.lock:
            self._before = {name: (store.version(name), store.peek(name)) for name in names}
            # An array that is lent may change in place.
            for name, (version, value) in self._before.items() if store.edits() is None else ():
                if isinstance(value, np.ndarray):
                    self._before[name] = version, checksum(value)

    def found(self) -> dict[str, int]:
        """The checksum of each. An array that was only lent out does not count."""
        store, written = self._store, {}
        with store.lock:
            for name, (version, old) in self._before.items():
                if store.version(name) != version:
                    new = checksum(store.peek(name))
                    if new != (old if isinstance(old, int) else _checksum_unless_gone(old)):
                        written[name] = new
        return written


def _checksum_unless_gone(array: Any) -> int | None:
    """A step may have donated it, or a handler have freed its shards."""
    with suppress(ProcessError):
        return None if isinstance(array, jax.Array) and array.is_deleted() else checksum(array)
    return None


def share_writes(group: ProcessGroup, store: Store, heard: Sequence[Mapping[str, int]]) -> None:
    """Have what each process has `found` hold for all. Of several writers, the first counts."""
    for name in sorted({name for each in heard for name in each}):
        sums = [each.get(name) for each in heard]
        if len(set(sums)) > 1:
            broadcast_weight(group, store, name, [each is not None for each in sums].index(True))
