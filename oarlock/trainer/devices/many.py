"""Several devices, each of which takes its share of every batch."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import jax
import numpy as np

from oarlock.distributed.mesh import LEAST_TO_CUT, Layout
from oarlock.parameters.store import Store
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.devices.one import SPREAD, Placement, Source, Weights, figures
from oarlock.trainer.metrics import Figures, Numbers
from oarlock.trainer.runtime.model import Model

T = TypeVar("T")

_STATE = 1


class MeshProgram:
    """A function over all the devices. It takes and gives arrays as a process holds them."""

    def __init__(
        self, layout: Layout, function: Callable[..., Any], batch: int | None, updates: bool
    ) -> None:
        self._layout = layout
        self._batch = batch
        self._updates = updates
        self._by_shapes: dict[Hashable, Any] = {}

        @jax.jit
        def shared_out(*arguments: Any) -> Any:
            given = list(arguments)
            if batch is not None:
                given[batch] = jax.tree.map(layout.by_sample, given[batch])
            return function(*given)

        self._function: Any = shared_out

    def __call__(self, *arguments: Any) -> Any:
        jitted, joined = self._prepared(arguments)
        return jitted(*joined)

    def _prepared(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The jitted function for these arguments, and the arguments as it takes them."""
        layout = self._layout
        joined = [
            jax.tree.map(layout.batch, list(each))
            if at == self._batch
            else jax.tree.map(partial(self._argument, across=self._updates and at == _STATE), each)
            for at, each in enumerate(arguments)
        ]
        leaves, structure = jax.tree.flatten(joined)
        key = structure, *[leaf.shape for leaf in leaves]
        if key not in self._by_shapes:
            results = self._function.eval_shape(*joined)
            self._by_shapes[key] = jax.jit(
                self._function,
                in_shardings=jax.tree.map(
                    lambda leaf: getattr(leaf, "sharding", layout.whole), tuple(joined)
                ),
                out_shardings=self._map_results(layout.sharding, results),
                donate_argnums=(0, 1) if self._updates else (),
            )
        return self._by_shapes[key], joined

    def _argument(self, leaf: Any, across: bool) -> Any:
        # jit sends numbers faster itself. The halted flag, though, is a device array after a step,
        # which must not cost a second compile.
        if isinstance(leaf, np.ndarray | np.number) and leaf.ndim < 2 and leaf.size < LEAST_TO_CUT:
            return leaf
        return self._layout.joined(leaf, across=across)

    def _map_results(self, change: Callable[..., Any], results: Any) -> Any:
        if not self._updates:
            return jax.tree.map(change, results)
        return tuple(
            jax.tree.map(partial(change, across=at == _STATE), each)
            for at, each in enumerate(results)
        )


class _PlacedStore:
    """A pool whose arrays move to the devices as they are used.

    They move one at a time, so that no device has to hold all of them whole.
    """

    def __init__(self, store: Store, layout: Layout) -> None:
        self._store = store
        self._layout = layout

    def peek(self, names: Sequence[str]) -> list[jax.Array]:
        return [self._placed(name, *self._store.peek([name])) for name in names]

    def take(self, names: Sequence[str]) -> list[jax.Array]:
        return [self._placed(name, *self._store.take([name])) for name in names]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def _placed(self, name: str, value: jax.Array) -> jax.Array:
        placed: jax.Array = self._layout.placed(value)
        # The pool gives a new copy each time of what is lent out, or is the user's own to keep.
        if placed is not value and self._store.peek([name])[0] is value:
            self._store.put([name], [placed])
            SPREAD.add(self._store)
        return placed


class ManyDevices(Placement):
    """Devices of this process alone."""

    is_one_device = False

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tests: WeakKeyDictionary[Model, Callable[..., Numbers]] = WeakKeyDictionary()

    def jit(
        self, function: Callable[..., T], *, batch: int | None = None, updates: bool = False
    ) -> Callable[..., T]:
        return MeshProgram(self._layout, function, batch, updates)

    def claim(self, store: Store) -> None:
        """They move as they are used."""

    def holding(self, store: Store) -> Store:
        return cast(Store, _PlacedStore(store, self._layout))

    def making_state(self) -> AbstractContextManager[Any]:
        # It may not fit on one accelerator.
        with suppress(RuntimeError):
            host: AbstractContextManager[Any] = jax.default_device(
                jax.local_devices(backend="cpu")[0]
            )
            return host
        return nullcontext()

    def measure(
        self,
        model: Model,
        weights: Weights,
        feeder: Feeder,
        reader: Source,
        source: str,
        *,
        by_user: bool,
    ) -> Figures:
        evaluation = model.evaluation(None)
        if model not in self._tests:
            self._tests[model] = self.jit(evaluation.jitted, batch=1)

        def evaluate(arrays: Any) -> Numbers:
            with weights.lock:
                return self._tests[model](weights.peek(evaluation.parameters), arrays)

        return figures(model, evaluate, feeder, reader, source)
