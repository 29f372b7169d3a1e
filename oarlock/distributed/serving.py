"""Reading an array that is spread over processes, whether one of them wants it or all do.

A process that waits at any all-gather also sends its shards to another that asks for them.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from oarlock.distributed.exchange import spec_of

Finder = Callable[[str], Any]
"""A method that gives the spread array of a name, or None."""


class Holders:
    """What has spread arrays, under numbers that are the same in all processes."""

    def __init__(self) -> None:
        self.next_number = 0
        self._finders: dict[int, weakref.WeakMethod[Finder]] = {}
        # Others may read a pool after the function that made it here has returned.
        self._latest: list[Finder] = []

    def add(self, number: int, finder: Finder, *, is_pool: bool) -> None:
        """The latest pool stays alive, with whatever is added after it."""
        self._finders = {at: each for at, each in self._finders.items() if each()}
        self._finders[number], self.next_number = weakref.WeakMethod(finder), number + 1
        self._latest = [finder] if is_pool else [*self._latest, finder]

    def find(self, number: int, name: str) -> Any:
        """None if it is gone."""
        finder = self._finders[number]() if number in self._finders else None
        array = finder and finder(name)
        return None if array is None or array.is_deleted() else array


def gathered(array: jax.Array) -> NDArray[Any]:
    """The whole of it. Every process must call this, directly after an all-gather."""
    sharding: Any = array.sharding
    return np.array(_gathering(sharding.mesh)(array).addressable_data(0))


@cache
def _gathering(mesh: Any) -> Any:
    return jax.jit(lambda each: each, out_shardings=NamedSharding(mesh, spec_of()))
