"""An exponential moving average of the weights, which training never reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.parameters import ParameterPool
from oarlock.parameters.store import Store
from oarlock.trainer.rules.base import Arrays


@dataclass
class Average:
    """The weights after update k count `decay ** (updates - k)`, and those shares sum to one.

    It has a dispatch of its own, so that the step compiles to the same code with it as without.
    """

    decay: float
    names: Sequence[str]
    values: Arrays

    def add(self, weights: Arrays, halted: jax.Array, updates: int) -> None:
        """Take in the weights after update number `updates`, unless training is halted."""
        share = (1 - self.decay) / (1 - self.decay**updates)
        self.values = _moved(self.values, weights[: len(self.values)], np.float32(share), halted)


@partial(jax.jit, donate_argnums=0)
def _moved(averages: Arrays, weights: Arrays, share: jax.Array, halted: jax.Array) -> Arrays:
    pairs = zip(averages, weights, strict=True)
    return [jnp.where(halted, old, old + share * (new - old)) for old, new in pairs]


class AveragedWeights:
    """A pool's weights, to read, with averages in the place of those that have one."""

    def __init__(self, store: Store, average: Average) -> None:
        self.lock = store.lock
        self._store = store
        self._average = average

    def peek(self, names: Sequence[str]) -> list[jax.Array]:
        """As `Store.peek`."""
        # Using the store comes first, since that finds a divergence.
        weights = self._store.peek(names)
        averages = dict(zip(self._average.names, self._average.values, strict=True))
        return [averages.get(name, each) for name, each in zip(names, weights, strict=True)]

    def pool(self) -> ParameterPool:
        """A copy of them all."""
        with self.lock:
            arrays = {name: self._store.read(name) for name in self._store.names()}
            pairs = zip(self._average.names, self._average.values, strict=True)
            return ParameterPool(arrays | {name: np.array(each) for name, each in pairs})
