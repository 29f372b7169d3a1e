"""The weights that handlers write in some quiet processes, while others have gone on.

Such a write is final, since every process has finished its event by then. One that uses the pool
before the next step fetches it on the side channel. The others get it once all have met again.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from oarlock.distributed.arrays import packed, unpacked
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.group import ProcessGroup
from oarlock.distributed.peers import Peers, Written
from oarlock.parameters.store import DeviceStore, Store


class LateWrites:
    """Those between two steps. The events there are numbered from 0."""

    def __init__(self, group: ProcessGroup, peers: Peers, store: Store) -> None:
        self._group, self._peers, self._store = group, peers, store
        self._own: dict[int, Written] = {}
        # How many events this process has left, and of how many the pool has all writes.
        self._left = self._taken = 0

    @property
    def has_own(self) -> bool:
        """Whether this process has written what it has yet to share."""
        return bool(self._own)

    def begin(self) -> None:
        """On going quiet."""
        self._left = self._taken = 0

    def leave_event(self, names: Iterable[str]) -> None:
        """Go on from a quiet event, and offer the weights that it has written."""
        progress = self._peers.progress
        if arrays := {name: self._store.read(name) for name in names}:
            self._own[self._left] = self._peers.written[progress.position] = Written(arrays)
        self._left += 1
        progress.note_left_out()

    def fetch(self) -> None:
        """While quiet: wait for the others to leave the same events, and take their writes."""
        while self._taken < self._left:
            event = self._peers.progress.position._replace(left_out=self._taken)
            for name, array in self._peers.written_at(event):
                self._take(name, array)
            self._taken += 1

    def share(self) -> None:
        """Give every process the writes that it has not fetched. All must call this."""
        own = [(event, name) for event, each in self._own.items() for name in each.arrays]
        heard = self._group.all_gather("the sharing of writes", (self._left, own))
        sources: dict[tuple[int, str], int] = {}
        for source, (_, theirs) in enumerate(heard):
            sources = dict.fromkeys(map(tuple, theirs), source) | sources
        if any(event >= left for event, _ in sources for left, _ in heard):
            raise ProcessError("A process has failed in an event whose writes others have taken.")
        for (event, name), source in sorted(sources.items()):
            data = self._group.broadcast(
                f"parameter {name!r}", partial(self._packed, event, name), source
            )
            if event >= self._taken:
                self._take(name, unpacked(data)[0][name])
        self._own = {}

    def _packed(self, event: int, name: str) -> bytes:
        return packed({name: self._own[event].arrays[name]})

    def _take(self, name: str, array: NDArray[Any]) -> None:
        """No handler has used the pool since, and an error in one must not undo this."""
        store = self._store
        store.write(name, array)
        if isinstance(store, DeviceStore) and store.is_marked:
            store.mark()
