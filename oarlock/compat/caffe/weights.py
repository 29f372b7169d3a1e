"""A net's weights, which live in its own pool or in those of nets that it shares with."""

import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ConfigError
from oarlock.base.memory import shortfall
from oarlock.compat.caffe.blobs import BaseBlob, LiveArray
from oarlock.compat.caffe.fillers import Array, fill
from oarlock.compat.caffe.translation import Parameter, Use
from oarlock.parameters import IParameterPool, ParameterFlag, ParameterPool
from oarlock.parameters.loans import LentArray, is_viewed
from oarlock.parameters.pool import store_of
from oarlock.parameters.store import DeviceStore
from oarlock.proto.shapes import Shape


class _Home:
    """One array of a pool, and its loan to a blob's `data`."""

    def __init__(self, pool: ParameterPool, name: str) -> None:
        self.pool, self.name = pool, name
        self.store = cast(DeviceStore, store_of(pool))
        self._loan: weakref.ref[Any] | None = None

    def held(self) -> LentArray | None:
        """The lent array, while the program has a view of it."""
        array = None if self._loan is None else self._loan()
        return array if array is not None and is_viewed(array) else None

    def lend(self) -> NDArray[Any]:
        if (array := self.held()) is not None:
            self.store.lend_again(self.name, array)
        lent = self.store.lend(self.name)
        self._loan = weakref.ref(lent)
        return lent

    def adopt(self, array: LentArray) -> None:
        self.store.lend_again(self.name, array)
        self._loan = weakref.ref(array)

    def on_device(self) -> jax.Array:
        with self.store.lock:
            # A lent array is copied for each pass, so a loan that nobody uses is ended.
            if self._loan and self.held() is None:
                self._loan = None
                return self.store.donate([self.name])[self.name]
            return self.store.get([self.name])[self.name]


class Weights(IParameterPool):
    """The parameters by name. Each is filled when it is first needed, unless it was set before.

    Attributes:
        diffs: The gradient of each learnable one.
        diffs_are_updates: Whether a solver has replaced those by its update, since they were
            last cleared.
    """

    def __init__(self, parameters: Mapping[str, Parameter], random: np.random.Generator) -> None:
        self._parameters, self._random = dict(parameters), random
        self._homes: dict[str, _Home] = {}
        self._given: dict[str, NDArray[Any]] = {}
        self.diffs = {name: LiveArray(each.shape) for name, each in parameters.items()}
        self.diffs_are_updates = False

    def clear_diffs(self) -> None:
        """Set all diffs to zero."""
        for diff in self.diffs.values():
            diff.set(0)
        self.diffs_are_updates = False

    def adopt(self, name: str, array: LentArray) -> None:
        """Take the values of an array, and have it be the parameter's `data` from now on."""
        self.write(name, array)
        self.home(name).adopt(array)

    def get_names(self) -> list[str]:
        return list(self._parameters)

    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        home = self.home(name)
        return home.pool.get_parameter(home.name, flag)

    def pool(self) -> IParameterPool:
        """The one pool that has them all under their names, if there is one, or else this."""
        homes = {name: self.home(name) for name in self._parameters}
        pools = {home.pool for home in homes.values()}
        if len(pools) == 1 and all(name == home.name for name, home in homes.items()):
            return pools.pop()
        return self if pools else ParameterPool({})

    def home(self, name: str) -> _Home:
        if name not in self._homes:
            self._make_pool([each for each in self._parameters if each not in self._homes])
        return self._homes[name]

    def share(self, name: str, other: "Weights", others_name: str) -> None:
        """Use another net's array from now on."""
        self._homes[name] = other.home(others_name)
        self._given.pop(name, None)

    def declare(self, hidden: Mapping[str, Parameter]) -> None:
        """Start afresh the layers' own state whose shape has changed with the inputs'."""
        for name, parameter in hidden.items():
            if name not in self._parameters or self._parameters[name].shape != parameter.shape:
                self._parameters[name] = parameter
                self._homes.pop(name, None)

    def read(self, name: str) -> Array:
        """A copy."""
        home = self.home(name)
        return home.pool[home.name].reshape(self._parameters[name].shape)

    def write(self, name: str, values: Any) -> None:
        """Copy in values of the parameter's size."""
        array = np.asarray(values, np.float32).reshape(self._parameters[name].shape or 1)
        if home := self._homes.get(name):
            home.pool[home.name] = array.reshape(home.store.shapes()[home.name])
        else:
            self._given[name] = array

    def on_device(self, names: Iterable[str]) -> dict[str, jax.Array]:
        """The present values, which the next training step may destroy."""
        return {name: self.home(name).on_device() for name in names}

    def renew_loans(self) -> None:
        """After training, bring the arrays that the program still holds up to date."""
        for home in self._homes.values():
            if home.held() is not None:
                home.lend()

    def _make_pool(self, names: list[str]) -> None:
        parameters = {name: self._parameters[name] for name in names}
        total = sum(math.prod(each.shape) for each in parameters.values())
        if problem := shortfall(8 * total):
            raise ConfigError(f"The net has {total:,} weights, and creating them {problem}.")
        arrays = {
            name: self._given.pop(name)
            if name in self._given
            else fill(each.filler, each.shape or (1,), self._random)
            for name, each in parameters.items()
        }
        pool = ParameterPool(arrays)
        self._homes.update({name: _Home(pool, name) for name in names})


class ParameterBlob(BaseBlob):
    """One of a layer's own blobs. `lr_multiplier` and `decay_multiplier` are its `param` entry."""

    def __init__(self, weights: Weights, use: Use) -> None:
        self._weights, self._use, self.name = weights, use, use.name

    @property
    def lr_multiplier(self) -> float:
        return self._weights._parameters[self.name].multipliers.lr_mult

    @property
    def decay_multiplier(self) -> float:
        return self._weights._parameters[self.name].multipliers.decay_mult

    @property
    def shape(self) -> Shape:
        return self._use.shape

    def _arrays(self, diff: bool) -> Array:
        weights = self._weights
        whole = weights.diffs[self.name].get() if diff else weights.home(self.name).lend()
        return whole.reshape(self.shape)
