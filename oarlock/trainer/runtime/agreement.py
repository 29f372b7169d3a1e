"""Keeping several processes' weights the same, and their runs in step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax

from oarlock.distributed.arrays import checksum, packed, unpacked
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

    def differing(self, tag: str, arrays: Sequence[Any]) -> list[int]:
        """The positions of those `arrays` that some process has with other values."""

        def compare(positions: list[int]) -> list[Any]:
            sums = [checksum(arrays[at]) if at < len(arrays) else None for at in positions]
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
        return id(array) not in self._arrays and getattr(array, "is_fully_addressable", True)


def broadcast_weight(group: ProcessGroup, store: Store, name: str, source: int) -> None:
    """Give every process the parameter as process `source` has it."""
    data = group.broadcast(f"parameter {name!r}", lambda: packed({name: store.read(name)}), source)
    store.write(name, unpacked(data)[0][name])


def agree_on_event(
    group: ProcessGroup, store: Store, names: Sequence[str], tag: str, deliver: Callable[[], bool]
) -> bool:
    """Deliver an event, so that what a handler writes in one process holds for all.

    `deliver` says whether a handler here has asked to stop, and the result whether any has.
    """
    # This also finds a divergence, which all must look into at the same time.
    before = store.get(names)
    stops = deliver()
    after = store.get(names)
    written = {name: checksum(after[name]) for name in names if _differs(before[name], after[name])}
    heard = group.all_gather(tag, (stops, written))
    for name in names if any(writes for _, writes in heard) else ():
        sums = [writes.get(name) for _, writes in heard]
        if len(set(sums)) > 1:
            broadcast_weight(group, store, name, [each is not None for each in sums].index(True))
    return any(stops for stops, _ in heard)


def _differs(old: Any, new: Any) -> bool:
    """An array that was only lent out is a new one too."""
    return old is not new and (old.is_deleted() or checksum(old) != checksum(new))
