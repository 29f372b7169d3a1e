"""What this process offers of the arrays that are spread over processes."""

import weakref
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from oarlock.base.shards import Box, box_of, is_spread, part_of

Finder = Callable[[str], list[Any]]
"""A method that gives the arrays of a name, the newest first. It must not wait for any lock."""


class Holders:
    """What has spread arrays, under numbers that are the same in all processes."""

    def __init__(self) -> None:
        self.next_number = 0
        self._finders: dict[int, weakref.WeakMethod[Finder]] = {}
        # Others may read a pool after the function that made it here has returned.
        self._latest: list[Finder] = []
        self._pinned: dict[tuple[int, str], list[Any]] = {}

    def add(self, number: int, finder: Finder, *, is_pool: bool) -> None:
        """The latest pool stays alive, with whatever is added after it."""
        self._finders = {at: each for at, each in self._finders.items() if each()}
        self._finders[number], self.next_number = weakref.WeakMethod(finder), number + 1
        self._latest = [finder] if is_pool else [*self._latest, finder]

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
        reference = self._finders.get(number)
        finder = reference() if reference else None
        return finder(name) if finder else []
