"""The default device, and what the trainer asks of any choice of devices."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast
from weakref import WeakSet

import jax

from oarlock.base.passes import reading_pass
from oarlock.parameters.store import Store
from oarlock.readers.protocol import reading
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.metrics import Figures, MetricTotals, Numbers, Report, Reports
from oarlock.trainer.rules.averaging import AveragedWeights
from oarlock.trainer.runtime.model import Model

T = TypeVar("T")

Source = Callable[[], Iterable[Any]]
Weights = Store | AveragedWeights

SPREAD: WeakSet[Store] = WeakSet()
"""The pools that have been moved to chosen devices."""


class Placement:
    """Everything on JAX's default device."""

    is_one_device = True

    def jit(
        self, function: Callable[..., T], *, batch: int | None = None, updates: bool = False
    ) -> Callable[..., T]:
        """Compile a part of the step.

        Args:
            batch: The position of the batch among its arguments, if it takes one.
            updates: Its first two arguments and results are the changed parameters and the
                update's state, and the arguments are donated.
        """
        return jax.jit(function, donate_argnums=(0, 1) if updates else ())

    def claim(self, store: Store) -> None:
        """Before training. Weights that another trainer left on its devices would draw it there."""
        if store in SPREAD:
            with store.lock:
                for name in store.names():
                    store.write(name, store.read(name))
                SPREAD.discard(store)

    def holding(self, store: Store) -> Store:
        """The pool, as the step is to use it."""
        return store

    def readable(self, state: Any) -> Any:
        """The update's state, such that the host can read it. Every process must ask."""
        return state

    def making_state(self) -> AbstractContextManager[Any]:
        """Surrounds the making of whole arrays that the first step will put in their places."""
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
        """The cost and metrics of a reader's samples, in test mode.

        A test that is started `by_user` may be one that other processes know nothing of.
        """
        evaluate = model.evaluation(None)
        store = cast(Store, weights)
        return figures(model, lambda arrays: evaluate(store, arrays), feeder, reader, source)


def figures(
    model: Model, evaluate: Callable[[Any], Numbers], feeder: Feeder, reader: Source, source: str
) -> Figures:
    """The total of what `evaluate` reports for each of a reader's batches."""
    tally = MetricTotals(model.reporter)
    with reading_pass(0), reading(reader, "The test reader") as items:
        for fed in feeder.batches(items, source):
            tally.add(Report(Reports(evaluate(fed.arrays))), fed.size)
    return tally.figures()
