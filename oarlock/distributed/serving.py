"""What this process offers of the arrays that are spread over processes."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import Any

from numpy.typing import NDArray

from oarlock.base.shards import Box, box_of, is_spread, part_of

Offer = Sequence[Mapping[str, Any]]
"""Arrays by name, the newest first. Their owner changes the mappings in place."""


class Holders:
    """What has spread arrays, under numbers that are the same in all processes.

    An offer outlives its owner, since others may read a pool after the function that made it here
    has returned.
    """

    def __init__(self) -> None:
        self.next_number = 0
        self._offers: dict[int, tuple[weakref.ref[object], Offer]] = {}
        self._pinned: dict[tuple[int, str], list[Any]] = {}

    def number_of(self, owner: object) -> int | None:
        """None if it offers nothing."""
        return next((at for at, (its, _) in self._offers.items() if its() is owner), None)

    def add(self, number: int, owner: object, offer: Offer) -> None:
        """This ends the owner's earlier offer, and those of owners that are gone."""
        if (earlier := self.number_of(owner)) is None and self._offers:
            # Shards that only a cycle still owns must make room for the new ones.
            gc.collect()
        self._offers = {
            at: each for at, each in self._offers.items() if at != earlier and each[0]() is not None
        }
        self._offers[number] = weakref.ref(owner), offer
        self.next_number = max(self.next_number, number + 1)

    def pin(self, number: int, name: str) -> None:
        """Keep an array that this process reads. Slower ones may read it after this has let go."""
        if arrays := list(filter(is_spread, self._find(number, name))):
            self._pinned[number, name] = arrays

    def unpin(self) -> None:
        """Once all have met again, or the arrays have been replaced in all."""
        self._pinned = {}

    def part(self, number: int, name: str, dtype: str, shard: Box, box: Box) -> NDArray[Any] | None:
        """A copy of the values in a `box` of one of this process's shards. None if it is gone."""
        for array in self._find(number, name) + self._pinned.get((number, name), []):
            if is_spread(array) and not array.is_deleted() and array.dtype.name == dtype:
                for each in array.addressable_shards:
                    if box_of(each.index, array.shape) == shard:
                        return part_of(each.data, box)
        return None

    def _find(self, number: int, name: str) -> list[Any]:
        _, offer = self._offers.get(number, (None, ()))
        # No Python runs between the lookups, so the owner's thread cannot move an array past them.
        return list(map(methodcaller("get", name), offer))
